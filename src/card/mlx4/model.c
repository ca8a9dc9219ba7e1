#include "card/mlx4/model.h"

#include <linux/pci_regs.h>

enum { SPEED_10_GBIT = 0x01, SPEED_40_GBIT = 0x40 };

const struct model models[] = {
    {
        .name = "connectx-3",
        .title = "ConnectX-3",
        .device_id = 0x1003,
        .firmware = {2, 42, 5000},
        .express_speed = PCI_EXP_LNKSTA_CLS_8_0GB,
        .ethernet_speed = SPEED_40_GBIT,
        .steers_by_group = true,
        .has_roce_v2 = true,
    },
    {
        .name = "connectx",
        .title = "ConnectX",
        .device_id = 0x673c, /* MT26428, which every driver since 2008 lists */
        .firmware = {2, 9, 1000},
        .express_speed = PCI_EXP_LNKSTA_CLS_5_0GB,
        .ethernet_speed = SPEED_10_GBIT,
    },
    {0},
};

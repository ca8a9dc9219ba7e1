#include "preload/view_pci.h"

#include "base/bytes.h"
#include "node/identity.h"

#include <errno.h>
#include <linux/pci_regs.h>
#include <stdlib.h>

#define ONLINE_CPUS "/sys/devices/system/cpu/online"
#define NO_RESOURCE "0x0000000000000000 0x0000000000000000 0x0000000000000000"

enum {
    ETHERNET_CLASS = 0x0200,
    MAX_CPUS = 8192,
    WORD_BITS = 32,
};

void view_describe_bus(struct tree *tree)
{
    tree_enter(tree, "sys/" PCI_ROOT "/pci_bus/" PCI_BUS);
    tree_enter(tree, "sys/class/pci_bus");
    tree_link(tree, PCI_BUS, "../../" PCI_ROOT "/pci_bus/" PCI_BUS);
}

/* Turns the kernel's list of ranges, such as 0-3,8, into bits. Returns the highest CPU. */
static unsigned read_online_cpus(struct tree *tree, uint32_t words[MAX_CPUS / WORD_BITS])
{
    FILE *file = fopen(ONLINE_CPUS, "re");
    char text[1024] = "0";
    unsigned highest = 0;

    tree->has_gaps |= !file && is_shortage(errno);
    if (file && !fgets(text, sizeof(text), file))
        text[0] = '\0';
    if (file)
        fclose(file);
    for (char *at = text; *at >= '0' && *at <= '9'; at += *at == ',') {
        unsigned long first = strtoul(at, &at, 10),
                      last = *at == '-' ? strtoul(at + 1, &at, 10) : first;

        for (unsigned long cpu = first; cpu <= last && cpu < MAX_CPUS; cpu++) {
            words[cpu / WORD_BITS] |= 1U << cpu % WORD_BITS;
            highest = cpu;
        }
    }
    return highest;
}

/* The function is on no NUMA node, so every CPU is near it. */
static void describe_cpus(struct tree *tree)
{
    uint32_t words[MAX_CPUS / WORD_BITS] = {0};
    char mask[ARRAY_SIZE(words) * sizeof("ffffffff")];
    unsigned word = read_online_cpus(tree, words) / WORD_BITS;
    size_t used = snprintf(mask, sizeof(mask), "%x", words[word]);

    while (word--)
        used += snprintf(mask + used, sizeof(mask) - used, ",%08x", words[word]);
    tree_file(tree, "local_cpus", "%s", mask);
    tree_link(tree, "local_cpulist", ONLINE_CPUS);
    tree_file(tree, "numa_node", "-1");
}

static void describe_identity(struct tree *tree, const char *address)
{
    uint8_t config[PCI_CFG_SPACE_SIZE] = {0};
    unsigned vendor = identity()->pci_vendor, part = identity()->part;
    char alias[64];

    store_le16(config + PCI_VENDOR_ID, vendor);
    store_le16(config + PCI_DEVICE_ID, part);
    store_le16(config + PCI_CLASS_DEVICE, ETHERNET_CLASS);
    store_le16(config + PCI_SUBSYSTEM_VENDOR_ID, vendor);
    store_le16(config + PCI_SUBSYSTEM_ID, part);
    tree_bytes(tree, "config", config, sizeof(config));
    tree_file(tree, "vendor", "0x%04x", vendor);
    tree_file(tree, "device", "0x%04x", part);
    tree_file(tree, "subsystem_vendor", "0x%04x", vendor);
    tree_file(tree, "subsystem_device", "0x%04x", part);
    tree_file(tree, "class", "0x%04x00", ETHERNET_CLASS);
    tree_file(tree, "revision", "0x00");
    snprintf(alias, sizeof(alias), "pci:v%08Xd%08Xsv%08Xsd%08Xbc02sc00i00", vendor, part, vendor,
             part);
    tree_file(tree, "modalias", "%s", alias);
    tree_file(tree, "uevent",
              "PCI_CLASS=%X00\nPCI_ID=%04X:%04X\nPCI_SUBSYS_ID=%04X:%04X\nPCI_SLOT_NAME=%s\n"
              "MODALIAS=%s",
              ETHERNET_CLASS, vendor, part, vendor, part, address, alias);
}

void view_describe_function(struct tree *tree, const char *function, const struct device *device)
{
    const char *address = strrchr(function, '/') + 1;

    tree_enter(tree, "sys/%s", function);
    describe_identity(tree, address);
    describe_cpus(tree);
    tree_file(tree, "irq", "0");
    tree_file(tree, "resource", NO_RESOURCE);
    tree_file(tree, "max_link_speed", "8.0 GT/s PCIe");
    tree_file(tree, "max_link_width", "16");
    tree_file(tree, "current_link_speed", "8.0 GT/s PCIe");
    tree_file(tree, "current_link_width", "16");
    tree_link(tree, "subsystem", "../../../bus/pci");
    tree_enter(tree, "sys/%s/net", function);
    tree_link(tree, device->interface, "/sys/class/net/%s", device->interface);
    tree_enter(tree, "sys/bus/pci/devices");
    tree_link(tree, address, "../../../%s", function);
}

/* CRC-32, as in Ethernet and zlib. */
#pragma once

#include "base/util.h"

/* The widths of carry-less multiplication that a processor may have beyond what libdeflate uses. */
enum wire_crc_width { WIRE_CRC_LIBRARY, WIRE_CRC_256_BITS, WIRE_CRC_512_BITS };

/* The widest that this processor has. It has the narrower ones too. */
enum wire_crc_width wire_crc_best_width(void);

/*
 * Continues `crc`, which starts as 0, and copies the bytes to `copy` unless that is NULL. Every
 * width gives the same result.
 */
uint32_t wire_crc(enum wire_crc_width width, uint32_t crc, const uint8_t *bytes, size_t size,
                  uint8_t *copy);

// int16 products. x86 multiplies and adds a pair of int16 in each 32-bit lane, where an FMA takes
// one float.
//
// Both operands are cut into groups of 128 inputs. Each group is divided by a scale of its own and
// rounded, so that its Euclidean norm stays below a limit. The product of the two limits is below
// 2^31, so by the Cauchy-Schwarz inequality a group's sum is exact in int32, in any order.
// The groups' sums are scaled back and added in float32, from the first upwards.
// As in an RMS norm, inputs are squared in float32: a norm above 2^64 gives NaN, and one below
// 2^-50 loses precision.
//
// Rounded inputs are [group, row], so that a tile's rows lie at fixed offsets. A panel of weights
// is padded with zeros to a multiple of 16 pairs of inputs, and has for each group:
//
//   scales   a bf16 power of two for each of the 32 outputs
//   rows     one for each pair of inputs, with the pair's weights for each output
//
// Since the scale is a power of two, only a weight below 128 times it is rounded. The others keep
// the eight significant bits of bf16. So a packed row holds the same integers in 12 bits each: 64
// magnitudes of a byte, and then 64 indices into FACTORS. The first 16 outputs have the lower half
// of each byte of indices.
#pragma once

#include "kernel.h"

enum { GROUP_PAIRS = 64, GROUP_INPUTS = 2 * GROUP_PAIRS, PADDING_PAIRS = 16 };

// Rounding can add 6 to a norm.
enum { INPUT_NORM = 32750, WEIGHT_NORM = 65500, LARGEST_WEIGHT = 255 * 64 };

enum { SCALES_BYTES = 64, PLAIN_PAIR_BYTES = 128, PACKED_PAIR_BYTES = 96, MAGNITUDES_BYTES = 64 };

typedef struct {
    int16_t words[GROUP_INPUTS];
    float scale;
} InputGroup;

static const int8_t FACTORS[16] = {1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64, 0};

// Of the 32 words of 16 outputs, the first 16 are packed at even places and the rest at odd ones.
INLINE int place_of_word(int word) { return word % 16 * 2 + word / 16; }

// Rounds to nearest, ties to even. Adding this number leaves the integer in a float's lowest bits.
INLINE int16_t to_int16(float x) { return (int16_t)to_bits(x + 0x1.8p23f); }

// Writes the panels that int16.h describes.

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "int16.h"

enum { PANEL_COLUMNS = 32, HALF_COLUMNS = 16, CHAINS = 8 };

typedef int16_t Group[PANEL_COLUMNS][GROUP_INPUTS];

// The least power of two that brings the weights within their limits. NaN unless they are finite.
static float choose_scale(const float *weights) {
    double squares[CHAINS] = {0}, total = 0;
    float largest[CHAINS] = {0}, least = 0x1p-120f;
    for (int k = 0; k < GROUP_INPUTS; k += CHAINS) {
        for (int i = 0; i < CHAINS; i++) {
            float size = fabsf(weights[k + i]);
            squares[i] += (double)size * size;
            largest[i] = size > largest[i] ? size : largest[i];
        }
    }
    for (int i = 0; i < CHAINS; i++) {
        total += squares[i];
        least = fmaxf(least, largest[i] / LARGEST_WEIGHT);
    }
    if (!isfinite(total)) return NAN;
    int exponent;
    float fraction = frexpf(fmaxf(least, (float)(sqrt(total) / WEIGHT_NORM)), &exponent);
    return ldexpf(1, exponent - (fraction == 0.5f));
}

// Pads the weights with zeros, and returns their scale as bf16.
static uint16_t round_weights(int16_t *out, const uint16_t *words, int64_t count) {
    float weights[GROUP_INPUTS] = {0};
    for (int64_t k = 0; k < count; k++) weights[k] = from_bits((uint32_t)words[k] << 16);
    float scale = choose_scale(weights), inverse = 1 / scale;
    for (int k = 0; k < GROUP_INPUTS; k++) out[k] = isnan(scale) ? 0 : to_int16(weights[k] * inverse);
    return to_bits(scale) >> 16;
}

static void write_plain(uint8_t *row, const Group group, int pair) {
    for (int column = 0; column < PANEL_COLUMNS; column++)
        memcpy(row + column * 4, &group[column][2 * pair], 4);
}

static void write_packed(uint8_t *row, const Group group, int pair) {
    uint8_t indices[2][2 * HALF_COLUMNS];
#pragma GCC unroll 64
    for (int word = 0; word < 2 * PANEL_COLUMNS; word++) {
        int weight = group[word / 2][2 * pair + word % 2], size = abs(weight);
        int shift = 24 - __builtin_clz(size | 128);
        int half = word / (2 * HALF_COLUMNS), place = place_of_word(word % (2 * HALF_COLUMNS));
        row[half * 2 * HALF_COLUMNS + place] = size >> shift;
        indices[half][place] = (weight < 0) << 3 | shift;
    }
    for (int place = 0; place < 2 * HALF_COLUMNS; place++)
        row[MAGNITUDES_BYTES + place] = indices[0][place] | indices[1][place] << 4;
}

// Each of the bf16 matrices, which are [outputs, inputs], gets an equal share of every panel's
// columns. Returns the panels' size, and writes them unless `out` is NULL.
EXPORT int64_t staffel_pack_int16(uint8_t *out, bool is_packed, const uint16_t *const *matrices,
                                  int64_t matrix_count, int64_t outputs, int64_t inputs) {
    int64_t share = PANEL_COLUMNS / matrix_count, panel_count = divide_up(outputs, share);
    int64_t pairs = round_up(divide_up(inputs, 2), PADDING_PAIRS);
    int64_t group_count = divide_up(pairs, GROUP_PAIRS);
    int64_t row_bytes = is_packed ? PACKED_PAIR_BYTES : PLAIN_PAIR_BYTES;
    for (int64_t index = 0; out && index < panel_count * group_count; index++) {
        int64_t panel = index / group_count, first = index % group_count * GROUP_INPUTS;
        Group group;
        for (int column = 0; column < PANEL_COLUMNS; column++, out += sizeof(uint16_t)) {
            int64_t output = min(panel * share + column % share, outputs - 1);
            const uint16_t *words = matrices[column / share] + output * inputs + first;
            uint16_t scale = round_weights(group[column], words, min(GROUP_INPUTS, inputs - first));
            memcpy(out, &scale, sizeof scale);
        }
        for (int pair = 0; pair < min(GROUP_PAIRS, pairs - first / 2); pair++, out += row_bytes)
            (is_packed ? write_packed : write_plain)(out, group, pair);
    }
    return panel_count * (group_count * SCALES_BYTES + pairs * row_bytes);
}

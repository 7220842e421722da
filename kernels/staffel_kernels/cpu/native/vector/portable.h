// Sixteen float lanes for any processor. This file is the definition: the other instruction sets
// are bit-identical for every operation.
//
// It uses the generic vectors of gcc and clang, because from plain arrays of 16 floats they leave
// much of a tile scalar.
#pragma once

#define KERNEL(name) staffel_##name##_portable

// Sized for 32 registers of 4 lanes, as on Arm.
enum { TILE_ROWS = 5, WIDE_TILE_ROWS = 2, BLOCK_TILES = 9 };

typedef float Quad __attribute__((vector_size(16)));
typedef uint32_t QuadBits __attribute__((vector_size(16)));
typedef int32_t QuadInts __attribute__((vector_size(16)));  // comparisons give these: -1 or 0

typedef struct {
    Quad quads[4];
} vec;

#define RETURN_QUADS(expression)                                       \
    vec result;                                                        \
    UNROLL for (int q = 0; q < 4; q++) result.quads[q] = (expression); \
    return result

// Generic vectors have no FMA, and compilers widen them one lane at a time.
#if defined(__aarch64__)
#include <arm_neon.h>

INLINE QuadBits quad_load_words(const uint16_t *from) { return vmovl_u16(vld1_u16(from)); }
INLINE Quad quad_fma(Quad a, Quad b, Quad c) { return vfmaq_f32(c, a, b); }
#else
INLINE QuadBits quad_load_words(const uint16_t *from) {
    return (QuadBits){from[0], from[1], from[2], from[3]};
}

INLINE Quad quad_fma(Quad a, Quad b, Quad c) {
    return (Quad){fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]),
                  fmaf(a[3], b[3], c[3])};
}
#endif

INLINE Quad quad_load(const float *from) {
    Quad quad;
    memcpy(&quad, from, sizeof quad);
    return quad;
}

INLINE Quad quad_select(QuadInts mask, Quad yes, Quad no) {
    return (Quad)((mask & (QuadInts)yes) | (~mask & (QuadInts)no));
}

INLINE Quad quad_from_f16(QuadBits half) {
    QuadBits sign = (half & 0x8000) << 16, rest = (half & 0x7fff) << 13;
    Quad finite = (Quad)rest * 0x1p112f;  // corrects the exponent's bias, even for subnormals
    Quad magnitude = quad_select(rest < 0x7c00 << 13, finite, (Quad)(rest | 0x7f800000));
    return (Quad)(sign | (QuadBits)magnitude);
}

INLINE vec vec_splat(float x) { RETURN_QUADS(((Quad){x, x, x, x})); }
INLINE vec vec_load(const float *from) { RETURN_QUADS(quad_load(from + 4 * q)); }

INLINE vec vec_load_bf16(const uint16_t *from) {
    RETURN_QUADS((Quad)(quad_load_words(from + 4 * q) << 16));
}

INLINE vec vec_load_f16(const uint16_t *from) {
    RETURN_QUADS(quad_from_f16(quad_load_words(from + 4 * q)));
}

// FP8 numbers, divided by FP8_UNIT.
INLINE vec vec_load_fp8(const uint8_t *from) {
    uint16_t words[LANES];
    for (int i = 0; i < LANES; i++) words[i] = (int8_t)from[i] * 128 & FP8_IN_F16;
    return vec_load_f16(words);
}

// The same for two vectors, which is quicker on AVX-512.
INLINE void vec_load_fp8_twice(vec *to, const uint8_t *from) {
    to[0] = vec_load_fp8(from), to[1] = vec_load_fp8(from + LANES);
}

// Stores numbers as bf16 without rounding them.
INLINE void vec_store_upper_words(uint16_t *to, vec a) {
    for (int i = 0; i < LANES; i++) to[i] = to_bits(a.quads[i / 4][i % 4]) >> 16;
}

INLINE void vec_store(float *to, vec a) {
    UNROLL for (int q = 0; q < 4; q++) memcpy(to + 4 * q, &a.quads[q], sizeof(Quad));
}

INLINE vec vec_add(vec a, vec b) { RETURN_QUADS(a.quads[q] + b.quads[q]); }
INLINE vec vec_sub(vec a, vec b) { RETURN_QUADS(a.quads[q] - b.quads[q]); }
INLINE vec vec_mul(vec a, vec b) { RETURN_QUADS(a.quads[q] * b.quads[q]); }
INLINE vec vec_div(vec a, vec b) { RETURN_QUADS(a.quads[q] / b.quads[q]); }

// a * b + c, rounded once.
INLINE vec vec_fma(vec a, vec b, vec c) {
    RETURN_QUADS(quad_fma(a.quads[q], b.quads[q], c.quads[q]));
}

// This and vec_min give b where either is NaN.
INLINE vec vec_max(vec a, vec b) {
    RETURN_QUADS(quad_select(a.quads[q] > b.quads[q], a.quads[q], b.quads[q]));
}

INLINE vec vec_min(vec a, vec b) {
    RETURN_QUADS(quad_select(a.quads[q] < b.quads[q], a.quads[q], b.quads[q]));
}

// `kept` where a >= b, and 0 elsewhere.
INLINE vec vec_keep_at_least(vec kept, vec a, vec b) {
    RETURN_QUADS(quad_select(a.quads[q] >= b.quads[q], kept.quads[q], (Quad){0}));
}

INLINE bool vec_any_at_least(vec a, vec b) {
    QuadInts any = {0};
    UNROLL for (int q = 0; q < 4; q++) any |= a.quads[q] >= b.quads[q];
    return any[0] | any[1] | any[2] | any[3];
}

// Moves the lowest bits into the exponent field.
INLINE vec vec_bits_to_exponent(vec a) { RETURN_QUADS((Quad)((QuadBits)a.quads[q] << 23)); }

// The biased exponent of a positive number.
INLINE vec vec_exponent(vec a) {
    RETURN_QUADS(__builtin_convertvector((QuadInts)a.quads[q] >> 23, Quad));
}

// Of each lane's 32 bits, the lowest four as an integer.
INLINE vec vec_low_nibble(vec a) {
    RETURN_QUADS(__builtin_convertvector((QuadInts)a.quads[q] & 15, Quad));
}

// The same bits as an FP4 number. Its sign, exponent and mantissa are moved to their places in f16.
INLINE Quad quad_low_fp4(QuadBits bits) {
    return quad_from_f16((bits & 8) << 12 | (bits & 7) << 9) * 0x1p14f;
}

INLINE vec vec_low_fp4(vec a) { RETURN_QUADS(quad_low_fp4((QuadBits)a.quads[q])); }

INLINE vec vec_drop_nibble(vec a) { RETURN_QUADS((Quad)((QuadBits)a.quads[q] >> 4)); }

typedef const uint8_t *Table;

INLINE Table table_load(const uint8_t *from) { return from; }

// A coded row of packed.h, as the plain row that it stands for.
INLINE vec vec_decode(Table table, const uint8_t *row) {
    uint16_t words[ROW_WEIGHTS];
    for (int column = 0; column < ROW_WEIGHTS; column++) {
        int place = place_of(column), index = row[ROW_WEIGHTS + place % 16] >> place / 16 * 4 & 15;
        words[word_of(column)] = table[index] << 8 | row[place];
    }
    vec decoded;
    memcpy(&decoded, words, sizeof decoded);
    return decoded;
}

// The bf16 number in the lower or upper half of each lane.
INLINE vec vec_word(vec a, int upper) {
    RETURN_QUADS((Quad)(upper ? (QuadBits)a.quads[q] >> 16 << 16 : (QuadBits)a.quads[q] << 16));
}

// Here a lane of b holds two int16, and one of the sum an int32: sum + pair[0] * b0 + pair[1] * b1.
INLINE Quad quad_dot_int16(const int16_t *pair, QuadBits b, QuadBits sum) {
    QuadInts first = (QuadInts)(b << 16) >> 16, second = (QuadInts)b >> 16;
    return (Quad)(sum + (QuadBits)(first * pair[0]) + (QuadBits)(second * pair[1]));
}

// `has_vnni` says that the processor has one instruction for this.
INLINE vec vec_dot_int16(const int16_t *pair, vec b, vec sum, bool has_vnni) {
    (void)has_vnni;
    RETURN_QUADS(quad_dot_int16(pair, (QuadBits)b.quads[q], (QuadBits)sum.quads[q]));
}

INLINE vec vec_from_int32(vec a) {
    RETURN_QUADS(__builtin_convertvector((QuadInts)a.quads[q], Quad));
}

// The lower or upper half of a packed row of int16.h, as that of the plain row.
INLINE vec vec_unpack_int16(const uint8_t *row, int half) {
    int16_t words[2 * LANES];
    for (int word = 0; word < 2 * LANES; word++) {
        int place = place_of_word(word), index = row[MAGNITUDES_BYTES + place] >> 4 * half & 15;
        words[word] = row[half * 2 * LANES + place] * FACTORS[index];
    }
    vec unpacked;
    memcpy(&unpacked, words, sizeof unpacked);
    return unpacked;
}

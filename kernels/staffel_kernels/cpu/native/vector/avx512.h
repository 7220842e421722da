// Sixteen float lanes in one AVX-512 register. portable.h defines the operations.
#pragma once

#include <immintrin.h>

#define KERNEL(name) staffel_##name##_avx512

enum { TILE_ROWS = 8, WIDE_TILE_ROWS = 8, BLOCK_TILES = 5 };

typedef __m512 vec;

INLINE vec vec_splat(float x) { return _mm512_set1_ps(x); }
INLINE vec vec_load(const float *from) { return _mm512_loadu_ps(from); }
INLINE void vec_store(float *to, vec a) { _mm512_storeu_ps(to, a); }

// One permutation puts word i into the high half of lane i and clears the low half.
INLINE vec vec_load_bf16(const uint16_t *from) {
    __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    __m512i words = _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)from));
    return _mm512_castsi512_ps(
        _mm512_maskz_permutexvar_epi16(0xaaaaaaaa, _mm512_slli_epi32(lanes, 16), words));
}

INLINE vec vec_load_f16(const uint16_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

INLINE vec vec_load_fp8(const uint8_t *from) {
    __m256i words = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
    words = _mm256_and_si256(_mm256_slli_epi16(words, 7), _mm256_set1_epi16(FP8_IN_F16));
    return _mm512_cvtph_ps(words);
}

INLINE void vec_load_fp8_twice(vec *to, const uint8_t *from) {
    __m512i words = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
    words = _mm512_and_si512(_mm512_slli_epi16(words, 7), _mm512_set1_epi16(FP8_IN_F16));
    to[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(words));
    to[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(words, 1));
}

INLINE void vec_store_upper_words(uint16_t *to, vec a) {
    __m256i words = _mm512_cvtepi32_epi16(_mm512_srli_epi32(_mm512_castps_si512(a), 16));
    _mm256_storeu_si256((__m256i *)to, words);
}

INLINE vec vec_add(vec a, vec b) { return _mm512_add_ps(a, b); }
INLINE vec vec_sub(vec a, vec b) { return _mm512_sub_ps(a, b); }
INLINE vec vec_mul(vec a, vec b) { return _mm512_mul_ps(a, b); }
INLINE vec vec_div(vec a, vec b) { return _mm512_div_ps(a, b); }
INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec vec_min(vec a, vec b) { return _mm512_min_ps(a, b); }

INLINE vec vec_keep_at_least(vec kept, vec a, vec b) {
    return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a, b, _CMP_GE_OQ), kept);
}

INLINE bool vec_any_at_least(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ) != 0; }

INLINE vec vec_bits_to_exponent(vec a) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 23));
}

INLINE vec vec_exponent(vec a) {
    return _mm512_cvtepi32_ps(_mm512_srli_epi32(_mm512_castps_si512(a), 23));
}

// The permutation looks at the lowest four bits only.
INLINE vec vec_low_nibble(vec a) {
    __m512 values = _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    return _mm512_permutexvar_ps(_mm512_castps_si512(a), values);
}

INLINE vec vec_low_fp4(vec a) {
    return _mm512_permutexvar_ps(_mm512_castps_si512(a), vec_load(FP4_VALUES));
}

INLINE vec vec_drop_nibble(vec a) {
    return _mm512_castsi512_ps(_mm512_srli_epi32(_mm512_castps_si512(a), 4));
}

typedef __m512i Table;

INLINE Table table_load(const uint8_t *from) {
    return _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)from));
}

// Both halves of a register hold the row's bytes, and each joins half of them into words.
INLINE vec vec_decode(Table table, const uint8_t *row) {
    __m512i shifts = _mm512_setr_epi64(0, 0, 4, 4, 0, 0, 4, 4);
    __m512i indices = _mm512_srlv_epi64(table_load(row + ROW_WEIGHTS), shifts);
    __m512i high = _mm512_shuffle_epi8(table, _mm512_and_si512(indices, _mm512_set1_epi8(15)));
    __m512i low = _mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i *)row));
    __m512i first = _mm512_unpacklo_epi8(low, high);
    return _mm512_castsi512_ps(_mm512_mask_unpackhi_epi8(first, ~0ull << 32, low, high));
}

INLINE vec vec_word(vec a, int upper) {
    __m512i bits = _mm512_castps_si512(a);
    return _mm512_castsi512_ps(upper ? _mm512_and_si512(bits, _mm512_set1_epi32(-65536))
                                     : _mm512_slli_epi32(bits, 16));
}

// As assembly, so that no compiler uses VNNI where the processor was not asked for it.
INLINE vec vec_dot_int16(const int16_t *pair, vec b, vec sum, bool has_vnni) {
    int32_t both;
    memcpy(&both, pair, sizeof both);
    __m512i a = _mm512_set1_epi32(both), products;
    if (has_vnni)
        __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    else
        __asm__("vpmaddwd %3, %2, %1\nvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
}

INLINE vec vec_from_int32(vec a) { return _mm512_cvtepi32_ps(_mm512_castps_si512(a)); }

// Both halves of a register hold the bytes. The multiplication adds two neighbouring bytes'
// products, so the lower half clears the odd factors and the upper half the even ones.
INLINE vec vec_unpack_int16(const uint8_t *row, int half) {
    const __m256i *nibbles = (const __m256i *)(row + MAGNITUDES_BYTES);
    __m512i indices = _mm512_broadcast_i64x4(_mm256_loadu_si256(nibbles));
    indices = _mm512_and_si512(_mm512_srli_epi16(indices, 4 * half), _mm512_set1_epi8(15));
    __m512i factors = _mm512_maskz_shuffle_epi8(
        0xaaaaaaaa55555555, table_load((const uint8_t *)FACTORS), indices);
    __m512i sizes = _mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i *)row + half));
    return _mm512_castsi512_ps(_mm512_maddubs_epi16(sizes, factors));
}

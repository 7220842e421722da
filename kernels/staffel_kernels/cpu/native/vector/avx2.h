// Sixteen float lanes in two AVX2 registers. portable.h defines the operations.
#pragma once

#include <immintrin.h>

#define KERNEL(name) staffel_##name##_avx2

// Six rows fill the 16 registers: 12 sums, 2 of weights, an input and the widening pattern.
enum { TILE_ROWS = 6, WIDE_TILE_ROWS = 2, BLOCK_TILES = 14 };

typedef struct {
    __m256 low, high;
} vec;

#define BOTH(operation, a, b) ((vec){operation(a.low, b.low), operation(a.high, b.high)})

// The broadcast is a plain load, so widening costs one shuffle, which need not take an FMA port.
INLINE __m256 half_load_bf16(const uint16_t *from) {
    __m256i words = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)from));
    __m256i pattern = _mm256_setr_epi32(0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                        0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080);
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(words, pattern));
}

INLINE __m256 half_load_f16(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

INLINE __m256 half_at_least(__m256 a, __m256 b) { return _mm256_cmp_ps(a, b, _CMP_GE_OQ); }

INLINE __m256 half_bits_to_exponent(__m256 a) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a), 23));
}

INLINE __m256 half_exponent(__m256 a) {
    return _mm256_cvtepi32_ps(_mm256_srli_epi32(_mm256_castps_si256(a), 23));
}

INLINE __m256 half_low_nibble(__m256 a) {
    return _mm256_cvtepi32_ps(_mm256_and_si256(_mm256_castps_si256(a), _mm256_set1_epi32(15)));
}

// The permutation looks at the lowest three bits only, and the fourth is the sign.
INLINE __m256 half_low_fp4(__m256 a) {
    __m256i bits = _mm256_castps_si256(a);
    __m256 sign = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_srli_epi32(bits, 3), 31));
    return _mm256_or_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(FP4_VALUES), bits), sign);
}

INLINE __m256 half_drop_nibble(__m256 a) {
    return _mm256_castsi256_ps(_mm256_srli_epi32(_mm256_castps_si256(a), 4));
}

INLINE vec vec_splat(float x) { return (vec){_mm256_set1_ps(x), _mm256_set1_ps(x)}; }

INLINE vec vec_load(const float *from) {
    return (vec){_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)};
}

INLINE vec vec_load_bf16(const uint16_t *from) {
    return (vec){half_load_bf16(from), half_load_bf16(from + 8)};
}

INLINE vec vec_load_f16(const uint16_t *from) {
    return (vec){half_load_f16(from), half_load_f16(from + 8)};
}

INLINE vec vec_load_fp8(const uint8_t *from) {
    __m256i words = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
    words = _mm256_and_si256(_mm256_slli_epi16(words, 7), _mm256_set1_epi16(FP8_IN_F16));
    return (vec){_mm256_cvtph_ps(_mm256_castsi256_si128(words)),
                 _mm256_cvtph_ps(_mm256_extracti128_si256(words, 1))};
}

INLINE void vec_load_fp8_twice(vec *to, const uint8_t *from) {
    to[0] = vec_load_fp8(from), to[1] = vec_load_fp8(from + LANES);
}

INLINE void vec_store_upper_words(uint16_t *to, vec a) {
    __m256i words = _mm256_packus_epi32(_mm256_srli_epi32(_mm256_castps_si256(a.low), 16),
                                        _mm256_srli_epi32(_mm256_castps_si256(a.high), 16));
    _mm256_storeu_si256((__m256i *)to, _mm256_permute4x64_epi64(words, 0xd8));
}

INLINE void vec_store(float *to, vec a) {
    _mm256_storeu_ps(to, a.low);
    _mm256_storeu_ps(to + 8, a.high);
}

INLINE vec vec_add(vec a, vec b) { return BOTH(_mm256_add_ps, a, b); }
INLINE vec vec_sub(vec a, vec b) { return BOTH(_mm256_sub_ps, a, b); }
INLINE vec vec_mul(vec a, vec b) { return BOTH(_mm256_mul_ps, a, b); }
INLINE vec vec_div(vec a, vec b) { return BOTH(_mm256_div_ps, a, b); }
INLINE vec vec_max(vec a, vec b) { return BOTH(_mm256_max_ps, a, b); }
INLINE vec vec_min(vec a, vec b) { return BOTH(_mm256_min_ps, a, b); }

INLINE vec vec_fma(vec a, vec b, vec c) {
    return (vec){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

INLINE vec vec_keep_at_least(vec kept, vec a, vec b) {
    vec mask = BOTH(half_at_least, a, b);
    return BOTH(_mm256_and_ps, kept, mask);
}

INLINE bool vec_any_at_least(vec a, vec b) {
    vec mask = BOTH(half_at_least, a, b);
    return _mm256_movemask_ps(_mm256_or_ps(mask.low, mask.high)) != 0;
}

INLINE vec vec_bits_to_exponent(vec a) {
    return (vec){half_bits_to_exponent(a.low), half_bits_to_exponent(a.high)};
}

INLINE vec vec_exponent(vec a) { return (vec){half_exponent(a.low), half_exponent(a.high)}; }

INLINE vec vec_low_nibble(vec a) { return (vec){half_low_nibble(a.low), half_low_nibble(a.high)}; }

INLINE vec vec_low_fp4(vec a) { return (vec){half_low_fp4(a.low), half_low_fp4(a.high)}; }

INLINE vec vec_drop_nibble(vec a) {
    return (vec){half_drop_nibble(a.low), half_drop_nibble(a.high)};
}

typedef __m256i Table;

INLINE Table table_load(const uint8_t *from) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)from));
}

INLINE vec vec_decode(Table table, const uint8_t *row) {
    __m256i shifts = _mm256_setr_epi64x(0, 0, 4, 4);
    __m256i indices = _mm256_srlv_epi64(table_load(row + ROW_WEIGHTS), shifts);
    __m256i high = _mm256_shuffle_epi8(table, _mm256_and_si256(indices, _mm256_set1_epi8(15)));
    __m256i low = _mm256_loadu_si256((const __m256i *)row);
    return (vec){_mm256_castsi256_ps(_mm256_unpacklo_epi8(low, high)),
                 _mm256_castsi256_ps(_mm256_unpackhi_epi8(low, high))};
}

INLINE __m256 half_word(__m256 a, int upper) {
    __m256i bits = _mm256_castps_si256(a);
    return _mm256_castsi256_ps(upper ? _mm256_and_si256(bits, _mm256_set1_epi32(-65536))
                                     : _mm256_slli_epi32(bits, 16));
}

INLINE vec vec_word(vec a, int upper) {
    return (vec){half_word(a.low, upper), half_word(a.high, upper)};
}

// As assembly, because compilers reorder integer sums, and then spill them.
INLINE vec vec_dot_int16(const int16_t *pair, vec b, vec sum, bool has_vnni) {
    (void)has_vnni;
    __m256 first, second;
    __asm__("vbroadcastss %[pair], %[second]\n"
            "vpmaddwd %[low], %[second], %[first]\n"
            "vpmaddwd %[high], %[second], %[second]\n"
            "vpaddd %[first], %0, %0\n"
            "vpaddd %[second], %1, %1"
            : "+x"(sum.low), "+x"(sum.high), [first] "=&x"(first), [second] "=&x"(second)
            : [pair] "m"(*(const int16_t(*)[2])pair), [low] "x"(b.low), [high] "x"(b.high));
    return sum;
}

INLINE vec vec_from_int32(vec a) {
    return (vec){_mm256_cvtepi32_ps(_mm256_castps_si256(a.low)),
                 _mm256_cvtepi32_ps(_mm256_castps_si256(a.high))};
}

// The multiplication adds two neighbouring bytes' products, so one of the factors is cleared.
INLINE vec vec_unpack_int16(const uint8_t *row, int half) {
    __m256i indices = _mm256_loadu_si256((const __m256i *)(row + MAGNITUDES_BYTES));
    indices = _mm256_and_si256(_mm256_srli_epi16(indices, 4 * half), _mm256_set1_epi8(15));
    __m256i factors = _mm256_shuffle_epi8(table_load((const uint8_t *)FACTORS), indices);
    __m256i sizes = _mm256_loadu_si256((const __m256i *)row + half), even = _mm256_set1_epi16(255);
    __m256i low = _mm256_maddubs_epi16(sizes, _mm256_and_si256(even, factors));
    __m256i high = _mm256_maddubs_epi16(sizes, _mm256_andnot_si256(even, factors));
    return (vec){_mm256_castsi256_ps(low), _mm256_castsi256_ps(high)};
}

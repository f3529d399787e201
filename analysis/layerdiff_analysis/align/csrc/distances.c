/* The inner loops of blocks.py, which has the same in NumPy. They read each row once. */
#include "compiled.h"

enum { PADDED = 32, ABSENT = 0 };

/* What `sketch.geometry` gives for one width. */
typedef struct {
    float shares[BANDS][PADDED], band_weights[BANDS], scale;
} Geometry;

/* The planes of `Distances`, in its order. */
enum { COMPARED, CANDIDATE_ONLY, IDENTICAL, EXACT, NONFINITE, BASELINE_NONFINITE, ALL_ZERO };
enum { ERROR, BASELINE, CANDIDATE, MAX_ABS, BASELINE_MIN, BASELINE_MAX, CANDIDATE_MIN, CANDIDATE_MAX };

static inline double larger(double a, double b) { return a > b ? a : b; }

static inline double sum_of_squares(const float *values, int count) {
    double sums[4] = {0};
    for (int i = 0; i < count; i += 4)
        for (int lane = 0; lane < 4; lane++) sums[lane] += (double)values[i + lane] * values[i + lane];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* As `sketch.squared_norm`. The buckets of a narrow row are its values, so `largest` is exact. */
static inline double squared_gap(const Row *c, const Row *r, const Geometry *geometry,
                                 bool is_narrow, double *largest) {
    float gaps[PADDED], bands[BANDS];
    for (int i = 0; i < BUCKETS; i++) gaps[i] = c->sums[i] - r->sums[i];
    gaps[BUCKETS] = 0;
    if (is_narrow) {
        for (int i = 0; i < BUCKETS; i++)
            *largest = larger(*largest, fabs((double)c->sums[i] - r->sums[i]));
        return sum_of_squares(gaps, PADDED);
    }
    for (int band = 0; band < BANDS; band++) {
        float gap = c->sums[BUCKETS + band] - r->sums[BUCKETS + band];
        for (int i = 0; i < PADDED; i++) gaps[i] -= gap * geometry->shares[band][i];
        bands[band] = gap * geometry->band_weights[band];
    }
    return sum_of_squares(bands, BANDS) + geometry->scale * sum_of_squares(gaps, PADDED);
}

/* `ours` and `theirs` are [blocks, token_pairs] places in the pools. Block n fills line `lines[n]`
 * of each plane, and a plane has `plane` cells. */
EXPORT int64_t measure_rows(const Row *candidate, const int32_t *ours, const Row *baseline,
                            const int32_t *theirs, const int64_t *lines, int64_t blocks,
                            int64_t token_pairs, const Geometry *geometry, int64_t width,
                            bool *flags, double *floats, int64_t plane) {
    bool is_narrow = width <= BUCKETS;
    for (int64_t block = 0; block < blocks; block++) {
        for (int64_t pair = 0; pair < token_pairs; pair++, ours++, theirs++) {
            const Row *c_row = candidate + *ours, *r_row = baseline + *theirs;
            const Statistics *c = &c_row->statistics, *r = &r_row->statistics;
            bool *flag = flags + lines[block] * token_pairs + pair;
            double *number = floats + lines[block] * token_pairs + pair;

            uint32_t c_bad = c->nan + c->posinf, r_bad = r->nan + r->posinf;
            uint32_t c_masked = c->neginf + c->masked, r_masked = r->neginf + r->masked;
            bool both = *ours != ABSENT && *theirs != ABSENT;
            bool nonfinite = both && (c_bad > r_bad || c_masked > r_masked);
            bool spoiled = both && !nonfinite && (c_bad < r_bad || c_masked < r_masked);
            bool identical = both && !spoiled && c_row->hash == r_row->hash;
            flag[COMPARED * plane] = both && !spoiled;
            flag[CANDIDATE_ONLY * plane] = *ours != ABSENT && *theirs == ABSENT;
            flag[IDENTICAL * plane] = identical;
            flag[EXACT * plane] = identical || is_narrow;
            flag[NONFINITE * plane] = nonfinite;
            flag[BASELINE_NONFINITE * plane] = spoiled;
            flag[ALL_ZERO * plane] = both && !nonfinite && c->norm == 0 && r->norm > 0;

            double c_norm = c->norm, r_norm = r->norm, error = 0, largest = 0;
            if (!identical) {
                double extremes = larger(fabsf(c->extremes[1] - r->extremes[1]), fabsf(c->extremes[0] - r->extremes[0]));
                double lowest = larger(fabs(c_norm - r_norm), extremes), highest = c_norm + r_norm;
                error = squared_gap(c_row, r_row, geometry, is_narrow, &largest);
                if (error < lowest * lowest) error = lowest * lowest;
                if (error > highest * highest) error = highest * highest;
                if (!is_narrow) largest = extremes;
            }
            number[ERROR * plane] = isnan(error) ? 0 : error;
            number[MAX_ABS * plane] = largest;
            number[BASELINE * plane] = r_norm * r_norm, number[CANDIDATE * plane] = c_norm * c_norm;
            number[BASELINE_MIN * plane] = r->extremes[0], number[BASELINE_MAX * plane] = r->extremes[1];
            number[CANDIDATE_MIN * plane] = c->extremes[0], number[CANDIDATE_MAX * plane] = c->extremes[1];
        }
    }
    return 0;
}

/* Adds a multiple of each term's buckets to `sums`, which is [token_pairs, BUCKETS]. `places` is
 * [terms, token_pairs], and a term starts in bucket `firsts[term]`. */
EXPORT int64_t add_buckets(const Row *pool, const int32_t *places, const int64_t *firsts,
                           const double *factors, int64_t terms, int64_t token_pairs,
                           double *restrict sums) {
    for (int64_t pair = 0; pair < token_pairs; pair++, sums += BUCKETS) {
        for (int64_t term = 0; term < terms; term++) {
            const float *buckets = pool[places[term * token_pairs + pair]].sums;
            double factor = factors[term];
            int first = (int)firsts[term];
            if (!first)
                for (int i = 0; i < BUCKETS; i++) sums[i] += factor * buckets[i];
            else
                for (int i = 0; i < BUCKETS; i++) sums[(i + first) % BUCKETS] += factor * buckets[i];
        }
    }
    return 0;
}

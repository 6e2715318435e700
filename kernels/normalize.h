// RMS normalisation with ggml's bits, but without waiting for each addition in turn as it does.
#pragma once

#include "common.h"

namespace paceline {
namespace {

inline double sum_of_squares(const float* values, int64_t begin, int64_t end) {
    double sum = 0;
    for (int64_t i = begin; i < end; ++i) sum += values[i] * values[i];
    return sum;
}

inline float mean_square(const float* values, int64_t count) {
    Doubles sums = splat(0.0);
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
        const Floats part = load_floats(values + i);
        sums = add(sums, to_doubles(mul(part, part)));
    }
    double lanes[kLanes], sum = sum_of_squares(values, i, count);
    store(lanes, sums);
    for (const double lane : lanes) sum += lane;
    // Another order changes the sum by less than this, which the float nearly always hides.
    const double doubt = sum * (count + kLanes) * 0x1p-52;
    const float least = (sum - doubt) / count, most = (sum + doubt) / count;
    return least == most ? least : sum_of_squares(values, 0, count) / count;
}

void normalize(const float* values, int64_t count, float epsilon, float* output) {
    const float scale = 1.0f / __builtin_sqrtf(mean_square(values, count) + epsilon);
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
        store(output + i, mul(load_floats(values + i), splat(scale)));
    }
    for (; i < count; ++i) output[i] = values[i] * scale;
}

}  // namespace
}  // namespace paceline

#include "draw.h"

#include <algorithm>
#include <cmath>

namespace paceline {
namespace {

// In logits: those that are passed over together, a cache line, and how far ahead to fetch.
constexpr size_t kRun = 64, kLine = 16, kAhead = 2048;

// As in paceline/sampling/noise.py.
uint64_t mix(uint64_t key, uint64_t index) {
    uint64_t bits = key + index * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

double gumbel(uint64_t key, int32_t token) {
    return -std::log(-std::log(((mix(key, token) >> 12) + 0.5) * 0x1p-52));
}

// A NaN counts as above.
bool has_any_above(const float* run, float floor) {
    typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
    const Four* logits = reinterpret_cast<const Four*>(run);
    auto below = logits[0] <= floor;
    for (size_t i = 1; i < kRun / 4; ++i) below &= logits[i] <= floor;
    return !(below[0] & below[1] & below[2] & below[3]);
}

}  // namespace

bool Draw::keep_top_k(std::span<const float> logits) {
    float floor = -INFINITY;
    count = 0;
    for (size_t first = 0; first < logits.size(); first += kRun) {
        const auto run = logits.subspan(first, std::min(kRun, logits.size() - first));
        for (size_t i = 0; i < kRun; i += kLine) __builtin_prefetch(run.data() + kAhead + i);
        if (run.size() == kRun && !has_any_above(run.data(), floor)) continue;
        for (size_t i = 0; i < run.size(); ++i) {
            if (run[i] <= floor) continue;
            if (!std::isfinite(run[i])) return false;
            count = std::min(count + 1, top_k);
            int place = count - 1;
            for (; place > 0 && scores[place - 1] < run[i]; --place) {
                scores[place] = scores[place - 1];
                tokens[place] = tokens[place - 1];
            }
            scores[place] = run[i];
            tokens[place] = first + i;
            if (count == top_k) floor = scores[count - 1];
        }
    }
    return count > 0;
}

int Draw::kept_by_top_p() const {
    double cumulative[kMostCandidates], total = 0;
    for (int i = 0; i < count; ++i) {
        // In single precision, as the stage is.
        cumulative[i] = total += std::exp(static_cast<float>(scores[i] - scores[0]));
    }
    return std::lower_bound(cumulative, cumulative + count, top_p * total) - cumulative + 1;
}

int Draw::kept_by_min_p() const {
    const float floor = scores[0] + std::log(min_p);
    return std::count_if(scores, scores + count, [&](double score) { return score >= floor; });
}

int32_t Draw::choose(std::span<const float> logits, uint64_t position) {
    if (!keep_top_k(logits)) return -1;
    if (top_p < 1) count = std::min(count, std::max(kept_by_top_p(), min_keep));
    if (min_p > 0) count = std::min(count, std::max(kept_by_min_p(), min_keep));

    const uint64_t position_key = mix(key, position + 1);
    const double highest = scores[0];
    double perturbed[kMostCandidates];
    int winner = 0;
    for (int i = 0; i < count; ++i) {
        scores[i] = (scores[i] - highest) / temperature;
        perturbed[i] = scores[i] + (has_noise && count > 1 ? gumbel(position_key, tokens[i]) : 0);
        if (perturbed[i] > perturbed[winner]) winner = i;
    }
    double total = 1;
    for (int i = 0; i < count; ++i) {
        if (i != winner) total += std::exp(perturbed[i] - perturbed[winner]);
    }
    confidence = 1 / total;
    return tokens[winner];
}

}  // namespace paceline

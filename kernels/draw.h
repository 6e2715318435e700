// The usual samplers in one call: top-k, top-p, min-p, temperature, and a choice by Gumbel-max.
//
// paceline/sampling/ defines them, and the tests hold this against it.
#pragma once

#include <cstdint>
#include <span>

namespace paceline {

inline constexpr int kMostCandidates = 256;

// Mirrored in paceline/native/draw.py.
struct Draw {
    int32_t top_k, min_keep;
    double top_p, min_p, temperature;
    uint64_t key;  // of the noise, without the position
    bool has_noise;

    // The latest draw: how clearly its token won, and the survivors, likeliest first.
    double confidence;
    int32_t count;
    int32_t tokens[kMostCandidates];
    double scores[kMostCandidates];

    // Returns the token, or -1 if the highest logit is not finite or any is NaN.
    int32_t choose(std::span<const float> logits, uint64_t position);

  private:
    bool keep_top_k(std::span<const float> logits);
    int kept_by_top_p() const;
    int kept_by_min_p() const;
};

}  // namespace paceline

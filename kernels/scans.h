// Searches through a text's tokens.
#pragma once

#include <cstdint>
#include <span>

namespace paceline {

using Tokens = std::span<const int32_t>;

// What most often followed the longest earlier occurrences of a text's end, among the latest few.
// Mirrored in paceline/native/scans.py.
struct Repetition {
    int32_t length;  // of those occurrences; zero if the last token is new
    int32_t token, votes, voters;
};

Repetition find_repetition(Tokens text, int longest);

}  // namespace paceline

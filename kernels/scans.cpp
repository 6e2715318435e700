#include "scans.h"

#include <algorithm>

namespace paceline {

Repetition find_repetition(Tokens text, int longest) {
    constexpr int kMostVoters = 16;
    int32_t followers[kMostVoters];  // the latest first
    Repetition found{};
    const int64_t last = std::ssize(text) - 1;
    for (int64_t end = last - 1; end >= 0; --end) {
        if (text[end] != text[last]) continue;
        int length = 1;
        while (length < longest && length <= end && text[end - length] == text[last - length]) {
            ++length;
        }
        if (length > found.length) found.length = length, found.voters = 0;
        if (length == found.length && found.voters < kMostVoters) {
            followers[found.voters++] = text[end + 1];
        }
    }
    for (const int32_t token : std::span(followers, found.voters)) {
        const int votes = std::count(followers, followers + found.voters, token);
        if (votes > found.votes) found.token = token, found.votes = votes;
    }
    return found;
}

}  // namespace paceline

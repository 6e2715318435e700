#pragma once

#include <vector>

#include "variant.h"

namespace paceline {

// Working memory that starts on a cache line and only ever grows.
class Buffer {
  public:
    void reserve(size_t bytes) {
        if (bytes > lines_.size() * kCacheLine) lines_ = std::vector<Line>(bytes / kCacheLine + 1);
    }
    char* data() { return reinterpret_cast<char*>(lines_.data()); }

  private:
    struct alignas(kCacheLine) Line {
        char bytes[kCacheLine];
    };
    std::vector<Line> lines_;
};

}  // namespace paceline

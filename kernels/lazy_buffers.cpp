// Keeps the unused part of a KV cache out of physical memory.
//
// libllama zeroes a context's buffers as it creates them, which touches every page. This file
// replaces the `clear` function of ggml's CPU buffers with one that maps fresh pages instead. They
// read as zeros, and the system gives them memory only when they are first written.
// paceline/native/lazy_buffers.py calls the two exported functions.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// These two follow ggml-backend-impl.h, as far as they are needed.
struct Buffer {
    void (*free)(Buffer*);
    void* tensor_functions[8];
    void (*clear)(Buffer*, uint8_t value);
    void* later_functions[4];
    const void* type;
    char* data;
    size_t size;
};

struct BufferType {
    void* get_name;
    Buffer* (*allocate)(BufferType*, size_t size);
};

#ifdef __APPLE__
using PageState = char;
#else
using PageState = unsigned char;
#endif

// Smaller buffers are not worth a mapping of their own.
constexpr size_t kSmallestLazyBuffer = size_t{1} << 20;

Buffer* (*ggml_allocate)(BufferType*, size_t);
void (*ggml_free)(Buffer*);

std::mutex mutex;
// The pages of each buffer that was cleared lazily. It is never destroyed, since a context may be
// freed while the process exits.
auto& lazy_pages = *new std::map<Buffer*, std::span<char>>;

std::span<char> whole_pages(const Buffer& buffer) {
    const size_t page = sysconf(_SC_PAGESIZE);
    const size_t before = -reinterpret_cast<uintptr_t>(buffer.data) % page;
    return {buffer.data + before, (buffer.size - before) / page * page};
}

bool map_zeros(std::span<char> pages) {
    return mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0) != MAP_FAILED;
}

void clear_lazily(Buffer* buffer, uint8_t value) {
    const std::span<char> pages = whole_pages(*buffer);
    if (value != 0 || !map_zeros(pages)) {
        std::memset(buffer->data, value, buffer->size);
        return;
    }
    std::fill(buffer->data, pages.data(), 0);
    std::fill(pages.data() + pages.size(), buffer->data + buffer->size, 0);
    const std::lock_guard lock(mutex);
    lazy_pages[buffer] = pages;
}

void forget_and_free(Buffer* buffer) {
    const std::lock_guard lock(mutex);
    lazy_pages.erase(buffer);
    ggml_free(buffer);
}

Buffer* allocate(BufferType* type, size_t size) {
    Buffer* buffer = ggml_allocate(type, size);
    // A buffer that does not read back through our declaration is left as ggml made it.
    if (buffer && size >= kSmallestLazyBuffer && buffer->type == type && buffer->size == size) {
        const std::lock_guard lock(mutex);
        ggml_free = buffer->free;
        buffer->free = forget_and_free;
        buffer->clear = clear_lazily;
    }
    return buffer;
}

}  // namespace

// Applies to the buffers that are allocated from now on. Calling it again changes nothing.
EXPORT void paceline_clear_lazily(void* cpu_buffer_type) {
    auto* type = static_cast<BufferType*>(cpu_buffer_type);
    const std::lock_guard lock(mutex);
    if (type->allocate == allocate) return;
    ggml_allocate = type->allocate;
    type->allocate = allocate;
}

// How much more memory the lazily cleared buffers will take once they are full.
EXPORT size_t paceline_untouched_bytes() {
    const size_t page = sysconf(_SC_PAGESIZE);
    const std::lock_guard lock(mutex);
    size_t untouched = 0;
    for (const auto& [buffer, pages] : lazy_pages) {
        std::vector<PageState> states(pages.size() / page);
        mincore(pages.data(), pages.size(), states.data());
        untouched += std::count_if(states.begin(), states.end(), [](int s) { return !(s & 1); });
    }
    return untouched * page;
}

// Lets the process survive a model file that shrinks while a forward pass reads it.
//
// Reading a mapped page beyond the end of its file raises SIGBUS. If the page is a guarded
// model's, the handler puts zeros in the place of the mapping and sets a flag, by which the caller
// knows to discard the pass. paceline/native/open_files.py calls the two exported functions.
#include <signal.h>
#include <sys/mman.h>

#include <atomic>
#include <cstddef>
#include <mutex>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

struct Mapping {
    char* begin;
    size_t size;
    std::atomic<volatile bool*> has_failed;  // null while this entry is free
};

// A signal handler can take no lock, so the table has a fixed size. A model has one mapping for
// each of its files, or a few.
Mapping mappings[1024];
std::mutex mutex;
struct sigaction previous_action;

void on_bus_error(int signal, siginfo_t* info, void*) {
    const char* address = static_cast<char*>(info->si_addr);
    for (Mapping& each : mappings) {
        volatile bool* has_failed = each.has_failed;
        if (!has_failed || address < each.begin || address >= each.begin + each.size) continue;
        *has_failed = true;
        const int flags = MAP_PRIVATE | MAP_ANON | MAP_FIXED;
        if (mmap(each.begin, each.size, PROT_READ, flags, -1, 0) != MAP_FAILED) return;
    }
    // It is not ours, so it gets the treatment that it would have had without this handler.
    sigaction(signal, &previous_action, nullptr);
    raise(signal);
}

void install_handler() {
    struct sigaction action{};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &previous_action);
}

}  // namespace

EXPORT void paceline_guard_mapping(char* begin, size_t size, bool* has_failed) {
    static std::once_flag installed;
    std::call_once(installed, install_handler);
    const std::lock_guard lock(mutex);
    for (Mapping& each : mappings) {
        if (each.has_failed) continue;
        each.begin = begin;
        each.size = size;
        each.has_failed = has_failed;
        return;
    }
}

// Forgets every mapping that was guarded with this flag.
EXPORT void paceline_release_mappings(bool* has_failed) {
    const std::lock_guard lock(mutex);
    for (Mapping& each : mappings) {
        if (each.has_failed == has_failed) each.has_failed = nullptr;
    }
}

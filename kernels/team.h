// Sharing one node's work among ggml's threads, which enter a custom node with no barrier to use.
#pragma once

#include <algorithm>
#include <atomic>
#include <thread>

#include "variant.h"

namespace paceline {

// A thread's view of the node that it is working on.
struct Worker {
    int index, count;
};

// Items that are each done once. A thread works through a range of its own, so that it reads
// memory in one stream, and then helps with the ranges of slower threads.
class Phase {
  public:
    template <class Work>
    void share(Worker worker, int64_t items, Work work) {
        const int ranges = std::min<int64_t>(worker.count, items);
        int64_t done = 0;
        for (int turn = 0; turn < ranges; ++turn) {
            const int range = (worker.index + turn) % ranges;
            const int64_t begin = items * range / ranges, end = items * (range + 1) / ranges;
            std::atomic<int64_t>& taken = taken_[range].value;
            while (begin + taken.load(std::memory_order_relaxed) < end) {
                const int64_t item = begin + taken.fetch_add(1, std::memory_order_relaxed);
                if (item >= end) break;
                work(item);
                ++done;
            }
        }
        if (done) done_.value.fetch_add(done, std::memory_order_release);
    }

    // Waits for the work, not for the threads: one that comes late holds nobody up.
    template <class Work>
    void share_and_wait(Worker worker, int64_t items, Work work) {
        constexpr int kSpinsBeforeYield = 20000;
        share(worker, items, work);
        for (int spins = 0; done_.value.load(std::memory_order_acquire) < items;) {
            if (spins < kSpinsBeforeYield) {
                ++spins;
                pause();
            } else {
                std::this_thread::yield();
            }
        }
    }

    void reset(int threads) {
        for (int i = 0; i < threads; ++i) taken_[i].value.store(0, std::memory_order_relaxed);
        done_.value.store(0, std::memory_order_relaxed);
    }

  private:
    struct alignas(2 * kCacheLine) Counter {  // CPUs fetch lines in pairs
        std::atomic<int64_t> value;
    };

    static void pause() {
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }

    Counter taken_[ggml::kMaxThreads];
    Counter done_;
};

struct Team {
    Phase prepare, compute;

    // Returns true to the last thread to leave, which has made the phases ready for the next node.
    // ggml's barrier between nodes keeps the others from starting on that one too soon.
    bool leave(Worker worker) {
        if (left_.fetch_add(1, std::memory_order_acq_rel) + 1 < worker.count) return false;
        prepare.reset(worker.count);
        compute.reset(worker.count);
        left_.store(0, std::memory_order_relaxed);
        return true;
    }

  private:
    std::atomic<int> left_;
};

}  // namespace paceline

// Which columns each query of an attention task sees.
#pragma once

#include <algorithm>

#include "scratch.h"

namespace paceline {
namespace {

constexpr float kMinusInfinity = -__builtin_inff();

class Sight {
  public:
    ALWAYS_INLINE Sight(const AttentionTask& task, const Scratch& scratch)
        : task_(task), scratch_(scratch) {}

    // Most blocks look the same to all queries, and then need no look at each one's mask.
    void find() const {
        combine_masks();
        for (int64_t block = 0; block < scratch_.blocks; ++block) {
            // The bits that all masks share make minus infinity only where all hide a column.
            const Floats common = load_halves(scratch_.in_all + block * kLanes);
            const uint16_t wanted = columns_with_cells(block) & unhidden(common);
            const bool is_plain = !wanted || !sum_of(load_shorts(scratch_.in_any + block * kLanes));
            scratch_.outlines[block] = {wanted, is_plain && wanted == 0xffff};
            std::fill_n(&seen(0, block), task_.query_count, wanted);
            for (int q = 0; !is_plain && q < task_.query_count; ++q) {
                seen(q, block) &= unhidden(mask(q, block));
            }
        }
    }

    Outline outline(int64_t block) const { return scratch_.outlines[block]; }
    uint16_t& seen(int q, int64_t block) const {
        return scratch_.seen[block * task_.query_count + q];
    }
    Floats mask(int q, int64_t block) const {
        const uint16_t* row = task_.queries[q].mask;
        if (!row) return splat(0.0f);
        return load_first_halves(row + block * kLanes, task_.columns - block * kLanes);
    }

    // Groups the queries that see any of a block. Those that must agree see the same columns of it.
    template <int Most, bool MustAgree, class Visit>
    ALWAYS_INLINE void each_group(int first, int last, int64_t block, Visit visit) const {
        const bool is_open = outline(block).is_open;
        for (int q = first, count; q < last; q += count) {
            const int most = std::min(Most, last - q);
            const auto joins = [&](uint16_t bits) ALWAYS_INLINE {
                return MustAgree ? bits == seen(q, block) : !bits == !seen(q, block);
            };
            count = is_open ? most : 1;
            while (count < most && joins(seen(q + count, block))) ++count;
            if (!seen(q, block)) continue;
            with_count<Most>(count, [&](auto size) ALWAYS_INLINE { visit(q, size); });
        }
    }

  private:
    const AttentionTask& task_;
    const Scratch& scratch_;

    static uint32_t unhidden(Floats mask) { return greater(mask, splat(kMinusInfinity)); }

    // A token's heads mostly share its mask.
    bool repeats_mask(int q) const {
        const auto has_it = [&](int earlier) {
            return earlier >= 0 && task_.queries[earlier].mask == task_.queries[q].mask;
        };
        return has_it(q - 1) || has_it(q - task_.head_queries);
    }

    void combine_masks() const {
        uint16_t* __restrict any = scratch_.in_any, * __restrict all = scratch_.in_all;
        std::fill_n(any, scratch_.blocks * kLanes, 0);
        std::fill_n(all, scratch_.blocks * kLanes, task_.queries[0].mask ? 0xffff : 0);
        for (int q = 0; q < task_.query_count; ++q) {
            fetch_floats(task_.queries[q].values, scratch_.key_width);  // for later
            const uint16_t* row = task_.queries[q].mask;
            if (!row || repeats_mask(q)) continue;
            for (int64_t i = 0; i < task_.columns; ++i) any[i] |= row[i], all[i] &= row[i];
        }
    }

    uint32_t columns_with_cells(int64_t block) const {
        const int64_t count = task_.columns - block * kLanes;
        if (count >= kLanes) {
            if (!task_.cells) return 0xffff;
            return greater(to_floats(load_ints(task_.cells + block * kLanes)), splat(-1.0f));
        }
        uint32_t bits = 0;
        for (int i = 0; i < count; ++i) {
            bits |= uint32_t{!task_.cells || task_.cells[block * kLanes + i] >= 0} << i;
        }
        return bits;
    }
};

}  // namespace
}  // namespace paceline

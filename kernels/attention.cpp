#include "attention.h"

#include <bit>
#include <cmath>
#include <vector>

#include "buffer.h"
#include "machine.h"

namespace paceline {
namespace {

// Of several KV heads: few enough queries for their sums to stay in the first-level cache.
constexpr int64_t kBandQueries = 32;
// Of one head, where each further query also shares in the converting of its cells.
constexpr int64_t kPartQueries = 64;
// Of one head. More would push the cells that were fetched ahead out of the first-level cache.
constexpr int64_t kNearQueries = 16;

float alibi_slope(float max_bias, uint64_t head, uint64_t heads) {
    if (max_bias <= 0) return 1;
    const uint64_t whole = std::bit_floor(heads);
    const double exponent = head < whole ? head + 1.0 : head - whole + 0.5;
    return std::exp2(-max_bias * exponent / whole);
}

CacheView view_of(const ggml::Tensor& cache, int64_t slice, int64_t slices) {
    return {cache.type, cache.at<char>(0, 0, slice * cache.ne[3] / slices), cache.nb[1],
            cache.nb[2], static_cast<int>(cache.ne[0])};
}

}  // namespace

bool has_attention_kernel(ggml::Type cache_type) {
    return cache_type == ggml::Type::F16 || cache_type == ggml::Type::Q8_0;
}

void compute_attention(const ggml::Tensor& node, AttentionParams params, const Variant& variant,
                       Team& team, Worker worker) {
    const ggml::Tensor &queries = *node.src[0], &keys = *node.src[1], &values = *node.src[2];
    const ggml::Tensor *mask = node.src[3], *sinks = node.src[4], *cells = node.src[5];
    const int64_t heads = queries.ne[2], slices = queries.ne[3], kv_heads = keys.ne[2];
    const int64_t group = heads / kv_heads;
    const int64_t head_queries = queries.ne[1] * group;  // that read one KV head

    // A task takes all the queries of several adjacent KV heads, whose cells lie side by side, or
    // part of the queries of one. It is made smaller until every thread has one.
    const int64_t fair_share = divide_up(slices * kv_heads * head_queries, worker.count);
    const int64_t parts = divide_up(head_queries, std::min(kPartQueries, fair_share));
    const int64_t band_heads = std::min(kBandQueries, fair_share) / head_queries;
    int64_t bands = divide_up(kv_heads, std::max<int64_t>(1, band_heads));
    if (slices == 1) bands = std::min(kv_heads, divide_up(bands, worker.count) * worker.count);

    thread_local std::vector<Query> list;
    thread_local Buffer scratch;
    team.compute.share(worker, slices * bands * parts, [&](int64_t item) {
        const int64_t part = item % parts, band = item / parts % bands,
                      slice = item / parts / bands;
        const int64_t first = head_queries * part / parts, end = head_queries * (part + 1) / parts;
        list.clear();
        for (int64_t kv = kv_heads * band / bands; kv < kv_heads * (band + 1) / bands; ++kv) {
            for (int64_t i = first; i < end; ++i) {
                const int64_t token = i / group, head = kv * group + i % group;
                list.push_back({
                    .values = queries.at<float>(token, head, slice),
                    .mask = mask
                                ? mask->at<uint16_t>(token, head % mask->ne[2], slice % mask->ne[3])
                                : nullptr,
                    .output = node.at<float>(head, token, slice),
                    .kv_head = kv,
                    .mask_slope = alibi_slope(params.max_bias, head, heads),
                    .sink = sinks ? sinks->at<float>(0)[head] : -INFINITY,
                });
            }
        }
        const AttentionTask task{
            .queries = list.data(),
            .query_count = static_cast<int>(list.size()),
            .head_queries = static_cast<int>(end - first),
            .keys = view_of(keys, slice, slices),
            .values = view_of(values, slice, slices),
            .cells = cells ? cells->at<int32_t>(slice) : nullptr,
            .columns = cells ? cells->ne[0] : keys.ne[1],
            .scale = params.scale,
            .soft_cap = params.soft_cap,
            .fetches_near = can_fetch_near() && head_queries <= kNearQueries,
        };
        scratch.reserve(variant.attention_scratch(task));
        variant.attend(task, scratch.data());
    });
    team.leave(worker);
}

}  // namespace paceline

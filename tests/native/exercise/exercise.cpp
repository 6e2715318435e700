// Runs one instruction set on seeded tensors of odd shapes, and prints a digest of each result.
//
// It needs neither ggml nor Python, so it also runs under an emulator. Each tensor is an allocation
// of its own exact size, so that a sanitizer sees any access beyond it.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "attention.h"
#include "draw.h"
#include "product.h"
#include "scans.h"

using namespace paceline;
using ggml::Type;

bool ggml::is_file_mapped(const Tensor&) { return false; }

namespace {

constexpr int kUnavailable = 77;
constexpr uint16_t kHalfMinusInfinity = 0xfc00;

std::mt19937 generator;  // its numbers are the same everywhere, unlike a distribution's
int64_t below(int64_t limit) { return generator() % limit; }

struct Array : ggml::Tensor {
    std::vector<uint8_t> bytes;

    Array(Type kind, int64_t columns, int64_t rows, int64_t matrices = 1) : Tensor{} {
        const Layout* layout = find_layout(kind == Type::I32 ? Type::F32 : kind);
        type = kind;
        ne[0] = columns, ne[1] = rows, ne[2] = matrices, ne[3] = 1;
        nb[0] = layout->block_bytes / kLanes;
        nb[1] = nb[0] * columns / layout->block_values;
        nb[2] = nb[1] * rows, nb[3] = nb[2] * matrices;
        bytes.resize(nb[3]);
        data = bytes.data();
        for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = random_byte(i, layout->block_values);
    }

    // Any bytes will do, as long as the floats and scales among them stay moderate.
    uint8_t random_byte(size_t offset, int block_values) const {
        const uint8_t byte = generator();
        if (type == Type::MXFP4) return offset % nb[0] ? byte : 120 + byte % 16;
        if (offset % 2 == 0) return byte;
        return block_values == kLanes || (byte & 0x70) == 0x70 ? (byte & 0x83) | 0x3c : byte;
    }
};

template <class Compute>
void report(const std::string& name, Array& node, Compute compute) {
    static Team team;
    std::memset(node.data, 0xff, node.bytes.size());  // NaN, unless it is written
    std::vector<std::thread> threads;
    for (int i = 0, count = 1 + below(5); i < count; ++i) {
        threads.emplace_back([&, i, count] { compute(team, Worker{i, count}); });
    }
    for (std::thread& thread : threads) thread.join();
    for (size_t i = 0; i < node.bytes.size() / sizeof(float); ++i) {
        if (std::isfinite(node.at<float>(0)[i])) continue;
        std::fprintf(stderr, "%s: result %zu is not finite\n", name.c_str(), i);
        std::exit(1);
    }
    uint64_t digest = 0;
    for (const uint8_t byte : node.bytes) digest = (digest ^ byte) * 0x100000001b3;
    std::printf("%s: %016llx\n", name.c_str(), static_cast<unsigned long long>(digest));
}

template <class Block>
void multiply(const Variant& variant, int64_t tokens, bool has_experts) {
    const Layout& layout = *find_layout(Block::kType, /*coarse=*/tokens % 5 == 0);
    const int64_t columns =
        Block::kValues == kLanes ? 1 + below(70) : Block::kValues * (1 + below(3));
    const int64_t rows = 1 + below(tokens < 100 ? 90 : 50), used = 1 + below(3), experts = 4;
    Array weights(Block::kType, columns, rows, has_experts ? experts : 1);
    Array input(Type::F32, columns, has_experts ? 1 : tokens, has_experts ? tokens : 1);
    Array node(Type::F32, rows, has_experts ? used : tokens, has_experts ? tokens : 1);
    Array routes(Type::I32, used, tokens);
    for (int64_t i = 0; i < used * tokens; ++i) routes.at<int32_t>(0)[i] = below(experts);
    node.src[0] = &weights, node.src[1] = &input, node.src[2] = has_experts ? &routes : nullptr;

    PanelStore store(false);
    Panels& panels = store.find_or_add(weights, layout);
    ActivationCache activations;
    activations.buffer.reserve(activation_bytes(node, panels, variant));
    const std::string name = "type " + std::to_string(static_cast<int>(Block::kType)) + ", " +
                             std::to_string(tokens) + (has_experts ? " routed tokens" : " tokens");
    report(name, node, [&](Team& team, Worker worker) {
        compute_product(node, panels, variant, activations, team, worker);
    });
}

template <class... Block>
void multiply_each(FormatList<Block...>, const Variant& variant, int64_t tokens, bool has_experts) {
    (multiply<Block>(variant, tokens, has_experts), ...);
}

void attend(const Variant& variant, int round) {
    const Type cache = round % 3 ? Type::F16 : Type::Q8_0;
    const auto odd_size = [&] { return cache == Type::F16 ? 1 + below(90) : 32 * (1 + below(3)); };
    const int64_t key_size = round % 4 ? odd_size() : 64 << below(2);
    const int64_t value_size = round % 4 ? odd_size() : key_size;
    const int64_t kv_heads = 1 + below(3), heads = kv_heads * (1 + below(4));
    const int64_t tokens = 1 + below(12), columns = 1 + below(80);
    Array queries(Type::F32, key_size, tokens, heads), node(Type::F32, value_size, heads, tokens);
    Array keys(cache, key_size, columns, kv_heads), values(cache, value_size, columns, kv_heads);
    Array mask(Type::F16, columns, tokens), sinks(Type::F32, heads, 1),
        cells(Type::I32, columns, 1);
    for (int64_t i = 0; i < columns; ++i) {
        cells.at<int32_t>(0)[i] = i && !below(5) ? -1 : below(columns);
        for (int64_t token = 0; i && token < tokens; ++token) {
            if (!below(3)) mask.at<uint16_t>(token)[i] = kHalfMinusInfinity;
        }
    }
    node.src[0] = &queries, node.src[1] = &keys, node.src[2] = &values;
    node.src[3] = below(4) ? &mask : nullptr;
    node.src[4] = below(3) ? nullptr : &sinks;
    node.src[5] = below(2) ? nullptr : &cells;
    const AttentionParams params{0.125f, below(4) ? 0.0f : 8.0f, below(4) ? 0.0f : 30.0f};
    report("attention " + std::to_string(round), node, [&](Team& team, Worker worker) {
        compute_attention(node, params, variant, team, worker);
    });
}

void normalize(const Variant& variant, int64_t size) {
    Array input(Type::F32, size, 1), node(Type::F32, size, 1);
    report("norm of " + std::to_string(size), node, [&](Team&, Worker worker) {
        if (worker.index == 0)
            variant.normalize(input.at<float>(0), size, 1e-5f, node.at<float>(0));
    });
}

void draw_and_scan(int round) {
    std::vector<float> logits(1 + below(600));
    for (float& logit : logits) logit = below(40) / 4.0f;
    Draw draw{};
    draw.top_k = round % 2 ? kMostCandidates : 1 + below(50), draw.min_keep = below(4);
    draw.top_p = 0.9137, draw.min_p = 0.05, draw.temperature = 0.8, draw.has_noise = true;
    std::vector<int32_t> text(below(300));
    for (int32_t& token : text) token = below(2);
    std::printf("draw %d: %d, repeating %d\n", round, draw.choose(logits, round),
                find_repetition(text, 1 + round % 16).length);
}

}  // namespace

int main(int count, char** arguments) {
    const Variant* variant = count == 2 ? find_variant(arguments[1]) : nullptr;
    if (!variant) return kUnavailable;
    for (int tokens = 1; tokens < 20; ++tokens) multiply_each(Formats{}, *variant, tokens, false);
    for (const int tokens : {1, 7, 30}) multiply_each(Formats{}, *variant, tokens, true);
    multiply_each(Formats{}, *variant, 1001, false);
    for (int round = 0; round < 200; ++round) attend(*variant, round);
    for (int size = 1; size < 70; ++size) normalize(*variant, size);
    for (int round = 0; round < 100; ++round) draw_and_scan(round);
}

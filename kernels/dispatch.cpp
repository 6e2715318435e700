// Checks at run time which of the compiled instruction sets this CPU supports.
//
// CMake defines HAS_<name> for each variant that it compiles. An emulated build runs on any CPU.
#include "variant.h"

#if defined(PACELINE_EMULATED)
#define CPU_HAS(...) true
#else
#define CPU_HAS(...) (__VA_ARGS__)
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif
#endif

namespace paceline {

extern const Variant portable, avx2, avx_vnni, avx512, avx512_vnni, neon;

const Variant* find_variant(std::string_view name) {
#if defined(__x86_64__) || defined(PACELINE_EMULATED)
#define SUPPORTS __builtin_cpu_supports
    const bool has_avx2 = CPU_HAS(SUPPORTS("avx2") && SUPPORTS("fma") && SUPPORTS("bmi"));
    [[maybe_unused]] const bool has_avx512 =
        has_avx2 && CPU_HAS(SUPPORTS("avx512f") && SUPPORTS("avx512bw") && SUPPORTS("avx512dq") &&
                            SUPPORTS("avx512vl"));
#endif
#ifdef HAS_avx512_vnni
    if (name == "avx512-vnni" && has_avx512 && CPU_HAS(SUPPORTS("avx512vnni"))) return &avx512_vnni;
#endif
#ifdef HAS_avx512
    if (name == "avx512" && has_avx512) return &avx512;
#endif
#ifdef HAS_avx2
    if (name == "avx2" && has_avx2) return &avx2;
#endif
#ifdef HAS_avx_vnni
    // AVX-VNNI is read from CPUID, since many versions of Clang can compile it but do not know it
    // in __builtin_cpu_supports.
    [[maybe_unused]] unsigned features, unused;
    if (name == "avx-vnni" && has_avx2 &&
        CPU_HAS(__get_cpuid_count(7, 1, &features, &unused, &unused, &unused) &&
                features & 1 << 4)) {
        return &avx_vnni;
    }
#endif
#if defined(HAS_neon) && defined(__APPLE__)
    if (name == "neon") return &neon;
#elif defined(HAS_neon) && defined(__linux__)
    if (name == "neon" && getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return &neon;
#endif
#ifdef HAS_portable
    if (name == "portable") return &portable;
#endif
    return nullptr;
}

}  // namespace paceline

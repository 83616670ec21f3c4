// The CPU kernels that `outrider_kernels.cpu` loads. setup.py compiles them once for each
// instruction set.
#include "lora.h"
#include "attention.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "encoder_attention.h"
#include "latent_attention.h"
#include "moe.h"
#include "ngrams.h"
#include "gemm.h"
#include "quantized_gemm.h"
#include "sampling.h"
#include "state_space.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT const Kernel gemm = kernel_of<Gemm>();
EXPORT const Kernel quantized_gemm = kernel_of<QuantizedGemm>();
EXPORT const Kernel lora_gemm = kernel_of<LoRAGemm>();
EXPORT const Kernel embed = kernel_of<Embed>();
EXPORT const Kernel act_and_mul = kernel_of<ActAndMul>();
EXPORT const Kernel rms_norm = kernel_of<RMSNorm>();
EXPORT const Kernel rms_norm_add = kernel_of<RMSNormAdd>();
EXPORT const Kernel layer_norm = kernel_of<LayerNorm>();
EXPORT const Kernel soft_cap = kernel_of<SoftCap>();
EXPORT const Kernel moe_route = kernel_of<MoERoute>();
EXPORT const Kernel grouped_gemm = kernel_of<GroupedGemm<Gemm>>();
EXPORT const Kernel grouped_quantized_gemm = kernel_of<GroupedGemm<QuantizedGemm>>();
EXPORT const Kernel moe_combine = kernel_of<MoECombine>();
EXPORT const Kernel delta_rule = kernel_of<DeltaRule>();
EXPORT const Kernel causal_conv = kernel_of<CausalConv>();
EXPORT const Kernel selective_scan = kernel_of<SelectiveScan>();
EXPORT const Kernel gated_rms_norm = kernel_of<GatedRMSNorm>();
EXPORT const Kernel rope_and_cache = kernel_of<RopeAndCache>();
EXPORT const Kernel paged_attention = kernel_of<PagedAttention>();
EXPORT const Kernel merge_splits = kernel_of<MergeSplits>();
EXPORT const Kernel encoder_attention = kernel_of<EncoderAttention>();
EXPORT const Kernel latent_rope_and_cache = kernel_of<LatentRopeAndCache>();
EXPORT const Kernel latent_projection = kernel_of<LatentProjection>();
EXPORT const Kernel sample = kernel_of<Sample>();
EXPORT const Kernel cutoff = kernel_of<Cutoff>();
EXPORT const Kernel ngram_lookup = kernel_of<NgramLookup>();

EXPORT const char* run(const char* calls, Int bytes, Int threads) {
  return run_calls(calls, bytes, threads);
}

// How many floats `PagedAttention::partials` needs for each query head of each token.
EXPORT Int split_floats(Int dim) {
  return KV_SPLITS * OnlineSoftmax::row_floats(round_up(dim, PANEL));
}

EXPORT bool is_permitted() {
#ifdef __AMX_BF16__
  return request_amx();
#else
  return true;
#endif
}

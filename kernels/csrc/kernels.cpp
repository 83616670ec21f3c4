// What `outrider_kernels.cpu` loads. setup.py compiles it once for each instruction set.
#include "adapters.h"
#include "attention.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "experts.h"
#include "ngrams.h"
#include "product.h"
#include "quantized.h"
#include "sampling.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT const Kernel product = kernel_of<Product>();
EXPORT const Kernel quantized_product = kernel_of<QuantizedProduct>();
EXPORT const Kernel adapter_product = kernel_of<AdapterProduct>();
EXPORT const Kernel embed = kernel_of<Embed>();
EXPORT const Kernel gate = kernel_of<Gate>();
EXPORT const Kernel norm = kernel_of<Norm>();
EXPORT const Kernel route = kernel_of<Route>();
EXPORT const Kernel expert_product = kernel_of<ExpertProduct<Product>>();
EXPORT const Kernel expert_quantized_product = kernel_of<ExpertProduct<QuantizedProduct>>();
EXPORT const Kernel combine = kernel_of<Combine>();
EXPORT const Kernel delta_rule = kernel_of<DeltaRule>();
EXPORT const Kernel rotate_and_cache = kernel_of<RotateAndCache>();
EXPORT const Kernel attend = kernel_of<Attend>();
EXPORT const Kernel merge = kernel_of<Merge>();
EXPORT const Kernel sample = kernel_of<Sample>();
EXPORT const Kernel cutoff = kernel_of<Cutoff>();
EXPORT const Kernel continuation = kernel_of<Continuation>();

EXPORT const char* run(const char* calls, Int bytes, Int threads) {
  return run_calls(calls, bytes, threads);
}

// How many floats `Attend::shared` takes for each query head of each token.
EXPORT Int shared_floats(Int dim) { return PARTS * Softmaxes::row_floats(round_up(dim, PANEL)); }

EXPORT bool is_permitted() {
#ifdef __AMX_BF16__
  return request_amx();
#else
  return true;
#endif
}

// LoRA's shrink or expand GEMM, for each run of consecutive rows that use the same slot.
#pragma once
#include "gemm.h"

struct LoRASlot {
  const void* weights[2];  // A (shrink) and B (expand)
  Int rank;                // 0 if it is empty
};

struct LoRAGemm {
  static constexpr Int SLICES = 8, MAX_RUN = 96;

  // The intermediate has room for the highest rank in every row, but a run's rows are packed
  // densely.
  Gemm all;
  const int64_t* row_slots;  // negative for none
  const LoRASlot* slots;
  Int is_expand;

  Int count_tasks() const { return SLICES; }

  void run(Tasks& tasks) const {
    dispatch_dtype(all.type, [&](auto value) {
      using T = decltype(value);
      for (Int task; tasks.next(task);) {
        for (Int first = 0, end, run = 0; first < all.rows; first = end) {
          const Int slot = row_slots[first], limit = std::min(first + MAX_RUN, all.rows);
          for (end = first + 1; end < limit && row_slots[end] == slot;) end++;
          if (slot < 0 || slots[slot].rank == 0) continue;
          Gemm gemm = all.for_rows<T>(first, end - first, slots[slot].weights[is_expand]);
          (is_expand ? gemm.inputs : gemm.outputs) = slots[slot].rank;
          // A run may have a single task, so the runs start at slices far apart.
          TaskSlice slice(gemm.count_tasks(), (task + 5 * run++) % SLICES, SLICES);
          gemm.run_typed<T>(slice);
        }
      }
    });
  }
};

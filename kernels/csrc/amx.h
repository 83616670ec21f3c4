// GEMM in bfloat16 on Intel AMX. It reads the same packed weights as `microkernel.h`.
#pragma once
#include <sys/syscall.h>
#include <unistd.h>

#include "microkernel.h"

// Linux gives a process the tile registers only if it asks.
inline bool request_amx() {
  constexpr int ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18;
  return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
}

// Configures the thread's eight tiles as 16 rows of 64 bytes, for as long as it lives.
struct AmxUnit {
  static constexpr int WIDTH = 32, MAX_ROWS = 32;

  AmxUnit() {
    alignas(64) static const struct {
      uint8_t palette = 1, start_row = 0, reserved[14] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } shapes;
    _tile_loadconfig(&shapes);
  }
  ~AmxUnit() { _tile_release(); }

  // It reads up to 15 rows past the strip, and writes as many rows of junk after the real sums.
  template <class Columns>
  void multiply(const bf16* x, Int rows, Int inputs, Columns columns, float* sums) const {
    constexpr int X_BYTES = WIDTH * sizeof(bf16), STEP_BYTES = Columns::STEP * sizeof(bf16);
    asm volatile("" ::: "memory");  // GCC's tile loads do not declare what they read
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (Int chunk = 0; chunk < inputs / CHUNK; chunk += WIDTH / CHUNK, x += rows * WIDTH) {
      _tile_loadd(4, x, X_BYTES);
      _tile_loadd(6, columns.panel(chunk, 0), STEP_BYTES);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, columns.panel(chunk, 1), STEP_BYTES);
      _tile_dpbf16ps(1, 4, 7);
      if (rows > 16) {
        _tile_loadd(5, x + 16 * WIDTH, X_BYTES);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
      columns.prefetch_steps(WIDTH / 2);
    }
    constexpr int SUM_BYTES = BLOCK * sizeof(float);
    _tile_stored(0, sums, SUM_BYTES);
    _tile_stored(1, sums + PANEL, SUM_BYTES);
    if (rows > 16) {
      _tile_stored(2, sums + 16 * BLOCK, SUM_BYTES);
      _tile_stored(3, sums + 16 * BLOCK + PANEL, SUM_BYTES);
    }
    asm volatile("" ::: "memory");
  }
};

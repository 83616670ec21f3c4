// Intel's tile instructions in plain C++, as its manual defines them, for a host that has none.
#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace emulated {
struct Config {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
inline thread_local Config config;
inline thread_local char tiles[8][16][64];

inline int rows_of(int tile) {
  if (config.palette != 1 || config.rows[tile] == 0) std::abort();  // the CPU would fault
  return config.rows[tile];
}

inline float widened(int tile, int row, int index) {
  float value = 0;
  std::memcpy(reinterpret_cast<char*>(&value) + 2, tiles[tile][row] + 2 * index, 2);
  return value;
}

inline void multiply(int sums, int a, int b) {
  for (int m = 0; m < rows_of(sums); m++)
    for (int k = 0; k < config.row_bytes[a] / 4; k++)
      for (int n = 0; n < config.row_bytes[sums] / 4; n++)
        for (int i = 0; i < 2; i++)
          reinterpret_cast<float*>(tiles[sums][m])[n] +=
              widened(a, m, 2 * k + i) * widened(b, k, 2 * n + i);
}

inline void load(int tile, const void* from, long stride) {
  for (int row = 0; row < rows_of(tile); row++)
    std::memcpy(tiles[tile][row], (const char*)from + row * stride, config.row_bytes[tile]);
}

inline void store(int tile, void* to, long stride) {
  for (int row = 0; row < rows_of(tile); row++)
    std::memcpy((char*)to + row * stride, tiles[tile][row], config.row_bytes[tile]);
}
}  // namespace emulated

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#define _tile_loadconfig(from) std::memcpy(&emulated::config, from, sizeof emulated::config)
#define _tile_release() (emulated::config = {})
#define _tile_zero(tile) std::memset(emulated::tiles[tile], 0, 64 * emulated::rows_of(tile))
#define _tile_loadd emulated::load
#define _tile_stored emulated::store
#define _tile_dpbf16ps emulated::multiply

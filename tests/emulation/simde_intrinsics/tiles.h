// The AMX instructions that the kernels use, for tiles of the full size. Any other size aborts.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

inline thread_local uint8_t tile_config[64], tile_bytes[8][16][64];

inline void _tile_loadconfig(const void* config) { std::memcpy(tile_config, config, 64); }
inline void _tile_storeconfig(void* config) { std::memcpy(config, tile_config, 64); }

inline auto& configured_tile(int tile) {
  const uint8_t* const row_bytes = tile_config + 16 + 2 * tile;
  const bool is_full = row_bytes[0] == 64 && row_bytes[1] == 0 && tile_config[48 + tile] == 16;
  if (tile_config[0] != 1 || !is_full) std::abort();
  return tile_bytes[tile];
}

inline void _tile_zero(int tile) { std::memset(configured_tile(tile), 0, 16 * 64); }

inline void _tile_loadd(int tile, const void* source, int64_t stride) {
  for (int row = 0; row < 16; ++row) {
    std::memcpy(configured_tile(tile)[row], static_cast<const char*>(source) + row * stride, 64);
  }
}

inline void _tile_stored(int tile, void* target, int64_t stride) {
  for (int row = 0; row < 16; ++row) {
    std::memcpy(static_cast<char*>(target) + row * stride, configured_tile(tile)[row], 64);
  }
}

// sums[m][n] += the sum over k of the dot product of signed word [m][k] and unsigned word [k][n].
inline void _tile_dpbsud(int sums, int is_signed, int is_unsigned) {
  const auto &a = configured_tile(is_signed), &b = configured_tile(is_unsigned);
  for (int m = 0; m < 16; ++m) {
    uint32_t row[16];
    std::memcpy(row, configured_tile(sums)[m], 64);
    for (int i = 0; i < 64; ++i) {
      for (int n = 0; n < 16; ++n) row[n] += int8_t(a[m][i]) * b[i / 4][4 * n + i % 4];
    }
    std::memcpy(configured_tile(sums)[m], row, 64);
  }
}

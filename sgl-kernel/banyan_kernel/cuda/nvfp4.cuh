// Widens NVFP4, as Nvfp4 in weights.py lays it out. It has no device instructions, so that a host can test it.
//
// A thread takes two adjacent codes of each `eighth` of 64 inputs. Their pair times their scale is exact in both
// 16-bit types, and is the weight over NVFP4_UNIT and the row's scale.

#pragma once

constexpr float NVFP4_UNIT = 1 << 14;

// In the low bits of the exponent, a code reads as its value / 2 ** 14 in fp16, and as its value / 2 ** 126 in bf16.
__device__ inline unsigned nvfp4_code_pair(unsigned word, int eighth) {
  const bool is_high = eighth % 2;  // in its byte
  const unsigned codes = word >> eighth % 4 / 2 * 8 & (is_high ? 0x00f000f0 : 0x000f000f);
  // One copy of a code has its sign in place, and another its magnitude. In bf16 they are far enough apart to be added.
  if (FP16) return (is_high ? codes << 8 | codes << 5 : codes << 12 | codes << 9) & 0x8e008e00;
  return codes * (is_high ? 0x104 : 0x1040) & 0x81c081c0;
}

// The scales of blocks `first` and `first` + 2, from the four of the 64 inputs. In bf16 they are 2 ** 112 too large.
__device__ inline unsigned nvfp4_two_scales(unsigned scale_bits, int first) {
  const unsigned two_bytes = __byte_perm(scale_bits, 0, first ? 0x4341 : 0x4240);
  return FP16 ? two_bytes << 7 : two_bytes * 16 + 0x70007000;
}

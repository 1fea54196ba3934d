#include "ranks/keys.h"

namespace stridewise::ranks {
namespace {

template <class Key, bool Encodes>
void recode(const KeyCode& code, void* data, Index count) {
  using Bits = std::make_unsigned_t<Key>;
  const Vec<Bits> if_negative = splat(Bits(code.if_negative)), flipped = splat(Bits(code.flipped));
  const Vec<Bits> rotation = splat(Bits(code.rotation));
  const auto recoded = [&](Vec<Bits> bits) SW_LAMBDA {
    if constexpr (sizeof(Key) == 1) return bits ^ flipped;
    if (!Encodes) bits = (bits + rotation) ^ flipped;
    bits ^= Vec<Bits>(Vec<std::make_signed_t<Key>>(bits) < 0) & if_negative;
    return Encodes ? (bits ^ flipped) - rotation : bits;
  };
  Bits* const row = static_cast<Bits*>(data);
  const Index last = count - kLanes<Key>;
  const Vec<Bits> tail = recoded(load(row + last));  // It overlaps the vector before it, so it is read first.
  for (Index i = 0; i < last; i += kLanes<Key>) store(row + i, recoded(load(row + i)));
  store(row + last, tail);
}

int mantissa_bits(Element element) {
  switch (element) {
    case Element::float16: return 10;
    case Element::bfloat16: return 7;
    case Element::float32: return 23;
    case Element::float64: return 52;
    default: return 0;
  }
}

}  // namespace

void KeyCode::encode(void* elements, Index count, Index bytes) const {
  if (!keeps_bits()) with_key(bytes, [&]<class Key>(Key) { recode<Key, true>(*this, elements, count); });
}

void KeyCode::decode(void* keys, Index count, Index bytes) const {
  if (!keeps_bits()) with_key(bytes, [&]<class Key>(Key) { recode<Key, false>(*this, keys, count); });
}

std::uint64_t KeyCode::key_of(std::uint64_t bits, Index bytes) const {
  const bool is_negative = bits >> (8 * bytes - 1) & 1;
  return (bits ^ (is_negative ? if_negative : 0) ^ flipped) - rotation;
}

KeyCode ordered_keys(Element element, bool descending) {
  const int mantissa = mantissa_bits(element);
  const bool is_signed = mantissa || element == Element::int8 || element == Element::int16 ||
                         element == Element::int32 || element == Element::int64;
  const bool key_is_signed = size_of(element) > 2;
  KeyCode code;
  if (is_signed != key_is_signed) code.flipped = sign_bit(element);
  if (descending) code.flipped = ~code.flipped;
  if (mantissa) code.if_negative = sign_bit(element) - 1, code.rotation = (std::uint64_t(1) << mantissa) - 1;
  return code;
}

}  // namespace stridewise::ranks

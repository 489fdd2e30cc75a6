// Moves a tile's rows between device memory and its columns in shared memory.
#pragma once

#include "tile.cuh"

namespace haframe {

template <class T, int R>
struct Transfers {
  using Bits = typename T::Bits;
  const TileView<T, R>& view;

  // Features lie by position, and get their signs on the way.
  HF_DEVICE void load_features(const void* from) const {
    each_batch(
        static_cast<const Bits*>(from), [](auto& rows, const uint16_t* signs, auto* units, auto count) {
          uint32_t words[count.value][R], sign[count.value];
          HF_EACH(k, count.value) {
            HF_EACH_ROW(r) words[k][r] = load_once(rows[r] + k * kWarp);
            sign[k] = sign_bits<sizeof(*rows[0])>(signs, k * kWarp);
          }
          HF_EACH(k, count.value) {
            HF_EACH_ROW(r) words[k][r] ^= sign[k];
            std::decay_t<decltype(*units)> unit;
            HF_EACH(w, unit.kWords) {
              unit.word[w] = kAsTheyCome ? words[k][w]
                                         : halves(words[k][2 * w % R], words[k][(2 * w + 1) % R], 2 * w >= R);
            }
            units[k * kWarp] = unit;
          }
        });
  }

  // A row whose `kept` bits are clear gets zeros, whatever its columns hold.
  HF_DEVICE void store_features(void* to, const uint32_t (&kept)[R]) const {
    each_batch(static_cast<Bits*>(to), [&](auto& rows, const uint16_t* signs, auto* units, auto count) {
      HF_EACH(k, count.value) {
        const auto unit = units[k * kWarp];
        const uint32_t sign = sign_bits<sizeof(*rows[0])>(signs, k * kWarp);
        HF_EACH_ROW(r) {
          const uint32_t word = kAsTheyCome
                                    ? unit.word[r % unit.kWords]
                                    : halves(unit.word[r / 2], unit.word[(R + r) / 2 % unit.kWords], r % 2);
          rows[r][k * kWarp] = (word ^ sign) & kept[r];
        }
      }
    });
  }

  // Has L2 fetch this block's next pack while it works on this one.
  HF_DEVICE void prefetch(const void* from) const {
    const TileView<T, R> next{view.args, view.first + R * static_cast<int>(gridDim.y)};
    if (warp() != warps() - 1) return;
#pragma unroll 1
    for (int r = 0; r < R && next.has(r); ++r) {
      const auto begin = reinterpret_cast<uintptr_t>(static_cast<const Bits*>(from) + next.feature_offset(r) +
                                                     view.tile().begin);
      const uintptr_t first = (begin + 15) / 16, end = (begin + view.tile().columns * sizeof(Bits)) / 16;
      prefetch_to_l2(reinterpret_cast<const Vector*>(16 * first), static_cast<int>(end - first));
    }
  }

  // Calls visit(label, column) in the order of the labels, so that neighbours reach neighbouring memory.
  template <class Visit>
  HF_DEVICE void each_class(Visit visit) const {
    const Tables& tables = view.args.tables;
    const int end = view.tile().begin + view.tile().columns;
#pragma unroll 4
    for (int i = view.tile().begin + thread(); i < end; i += threads()) {
      visit(__ldg(tables.sorted_labels + i), __ldg(tables.sorted_columns + i));
    }
  }

  HF_DEVICE void load_classes(const void* from) const {
    each_class([&](int label, int j) {
      HF_EACH_ROW(r)
        view.element(j, r).word[0] = __ldg(static_cast<const Bits*>(from) + view.class_offset(r) + label);
    });
  }

  HF_DEVICE void store_classes(void* to) const {
    each_class([&](int label, int j) {
      HF_EACH_ROW(r) static_cast<Bits*>(to)[view.class_offset(r) + label] = view.element(j, r).word[0];
    });
  }

 private:
  static constexpr int kAhead = 8;  // accesses to each row that a thread has in flight

  static constexpr bool kAsTheyCome = sizeof(Bits) == 4 || R == 1;  // interleaving splits no word

  static HF_DEVICE uint32_t halves(uint32_t a, uint32_t b, bool upper) {
    return __byte_perm(a, b, upper ? 0x7632 : 0x5410);
  }

  template <int Bytes>
  static HF_DEVICE uint32_t sign_bits(const uint16_t* signs, int word) {
    if (Bytes == sizeof(Bits)) return uint32_t{__ldg(signs + word)} << (8 * Bytes - 16);
    return __ldg(reinterpret_cast<const uint32_t*>(signs) + word);
  }

  // Calls move(each row's word, its signs, the columns that they fill, a count) for so many words,
  // a warp's width apart. Two 16-bit elements move as one word where every row allows it.
  template <class Element, class Move>
  HF_DEVICE void each_batch(Element* rows, Move move) const {
    if constexpr (sizeof(Bits) == 2) {
      const auto first = static_cast<unsigned>(reinterpret_cast<uintptr_t>(rows) / 2);
      if (opaque(first | view.args.stride | view.tile().begin | view.tile().columns) & 1)
        return each_batch_of<Element>(rows, move);
    }
    each_batch_of<std::conditional_t<std::is_const_v<Element>, const uint32_t, uint32_t>>(rows, move);
  }

  template <class Word, class Element, class Move>
  HF_DEVICE void each_batch_of(Element* rows, Move move) const {
    constexpr unsigned kColumns = sizeof(Word) / sizeof(Bits), kBatch = kWarp * kAhead;
    const unsigned words = view.tile().columns / kColumns, whole = words / kBatch * kBatch;
    const unsigned begin = view.tile().begin;
    Word* starts[R];
    HF_EACH_ROW(r) starts[r] = reinterpret_cast<Word*>(rows + begin + view.feature_offset(r));
    const uint16_t* signs = view.args.tables.signs + begin;
    const auto move_from = [&](unsigned word, auto count) {
      Word* from[R];
      HF_EACH_ROW(r) from[r] = starts[r] + word;
      move(from, signs + size_t{word} * kColumns,
           reinterpret_cast<Packed<T, R * kColumns>*>(&view.column(0)) + word, count);
    };
#pragma unroll 1
    for (unsigned word = warp() * kBatch + lane(); word < whole; word += threads() * kAhead)
      move_from(word, std::integral_constant<int, kAhead>());
#pragma unroll 1
    for (unsigned word = whole + thread(); word < words; word += threads())
      move_from(word, std::integral_constant<int, 1>());
  }
};

}  // namespace haframe

// The two directions of a 4 x 4 convolution of stride 2, on bordered images. They link a big level
// of C channels to a small one of D through a weight (D, 4, 4, C). A halving layer goes down and
// its input's gradient up, and a doubling layer the other way round.
#pragma once

#include <vector>

#include "cpu/images.h"
#include "cpu/product.h"

namespace groupdis {

using Offsets = std::vector<int64_t>;

// The offsets of all points of a grid, given as {count, stride} from the slowest axis on.
inline Offsets grid(std::initializer_list<std::pair<int64_t, int64_t>> axes, int64_t origin = 0) {
  int64_t size = 1;
  for (const auto& axis : axes) size *= axis.first;
  Offsets offsets(size, origin);
  int64_t filled = 1;
  for (auto axis = std::rbegin(axes); axis != std::rend(axes); ++axis) {
    for (int64_t i = 1; i < axis->first; ++i) {
      const int64_t shift = i * axis->second;
      for (int64_t j = 0; j < filled; ++j) offsets[i * filled + j] = offsets[j] + shift;
    }
    filled *= axis->first;
  }
  return offsets;
}

inline int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

// Along one axis: neighbouring windows, and those of their taps that lie inside the image.
struct Band {
  Range windows, taps;
};

// Cuts `windows` of `side` taps, `stride` apart, where the taps inside `length` change.
inline std::vector<Band> bands(Range windows, int64_t side, int64_t stride, int64_t length) {
  std::vector<Band> found;
  for (int64_t i = windows.begin; i < windows.end; ++i) {
    const Range taps{i == 0, lesser(side, length + 1 - i * stride)};
    if (i > 1 && !found.empty() && taps.end == found.back().taps.end) {
      ++found.back().windows.end;
    } else {
      found.push_back({{i, i + 1}, taps});
    }
  }
  return found;
}

// A product whose rows are the windows of up to `images` images.
//
// Down, a small pixel sums a 4 x 4 window: four runs of 4 C adjacent values. Up, each 2 x 2 window
// of small pixels gives 2 x 2 big ones: two runs of 2 C adjacent sums. The tile writes whole
// vectors, so what it writes past a run is overwritten by the next run or lands between lines.
//
// In a small image many windows reach into the border. Given images enough to fill tiles with them,
// they form patches of their own, which skip the zeros. Up, half of what such a window gives lies
// in the border too, so a panel that holds only that half passes over it.
template <class T>
class Windows {
 public:
  using A = Acc<T>;
  Layout sums;  // of the result

  Windows(Level big, Level small, bool up, int64_t images) : big_(big), small_(small), up_(up) {
    const Level from = up ? small : big;
    const Layout in = from.bordered();
    const int64_t side = up ? 2 : 4, runs = up ? 2 : 1;
    const int64_t lines = small.height + up, across = small.width + up, channels = from.channels;
    run_ = up ? 2 * big.channels : small.channels;
    padded_run_ = round_up(run_, runs * run_ <= kLanes<T> ? kLanes<T> / runs : kLanes<T>);
    vectors_ = runs * padded_run_ / kLanes<T>;
    const int64_t line = round_up(across * run_ + padded_run_ - run_, kLanes<T>);
    sums = {up ? line + big.channels : 0, line, runs * lines * line};
    steps_ = grid({{side, in.line}, {side * channels / kPerWord<T>, kPerWord<T>}});
    halves_ = grid({{runs, line}, {2 * padded_run_ / kLanes<T>, kLanes<T> / 2}});

    // The panels fall into equal spans, each of one parity of big lines, or of lines and columns.
    const int64_t down = 1 + (up && padded_run_ % kPanelWidth<T> == 0);
    const int64_t right = 1 + (up && big.channels % kPanelWidth<T> == 0);
    const auto needed = [](int64_t parities, int64_t parity, int64_t windows, int64_t length) {
      return parities == 1 ? Range{0, windows}
             : parity == 0 ? Range{1, windows}
                           : Range{0, ceil_div(length, 2)};
    };
    for (int64_t i = 0; i < down * right; ++i) {
      spans_.push_back(patches(needed(down, i / right, lines, big.height),
                               needed(right, i % right, across, big.width), images));
    }
  }

  int64_t packed_vectors() const { return steps_.size() * vectors_; }

  void pack(const T* weight, Sums<T>* panels) {
    panels_ = panels;
    const int64_t taps = 16 * big_.channels, depth = steps_.size();
    for (int64_t first = 0; first < vectors_; first += kTileVectors) {
      const int64_t column = first * kLanes<T>, vectors = lesser(kTileVectors, vectors_ - first);
      Sums<T>* panel = panels + first * depth;
      if (!up_) {
        const int64_t columns = lesser(kPanelWidth<T>, run_ - column);
        pack_columns<T>({weight + column * taps, taps}, taps, columns, panel);
        continue;
      }
      // Pixel (y, x) of the window reaches its big pixels through the taps from (2 - 2y, 2 - 2x)
      // on.
      const int64_t c = big_.channels;
      const Offsets rows = grid({{2, -8 * c}, {2, -2 * c}, {small_.channels, taps}});
      for (int64_t v = 0; v < vectors; ++v) {
        const int64_t start = column + v * kLanes<T>;
        const T* run = weight + 10 * c + start / padded_run_ * 4 * c;
        const auto at = lanes_from<T>(start % padded_run_, run_);
        const auto words = [&](const T* from, int64_t k) GD_LAMBDA {
          const int64_t* row = &rows[k * kPerWord<T>];
          return words_across(at, from + row[0], from + row[kPerWord<T> - 1]);
        };
        for (int64_t k = 0; k < depth; ++k) {
          Sums<T>& packed = panel[k * vectors + v] = words(run, k);
          if (padded_run_ < kLanes<T>) {  // both runs lie in one vector
            const Sums<T> second = words(run + 4 * c, k);
            memcpy(reinterpret_cast<A*>(&packed) + padded_run_, &second, sizeof second / 2);
          }
        }
      }
    }
  }

  // Threads that have no images of their own share the panels, or else the lines of windows.
  void run(const T* bordered, int64_t count, A* out) const {
    const int64_t panels = ceil_div(vectors_, kTileVectors);
    const int64_t work = product_work(count * small_.pixels() * packed_vectors() * kLanes<T>);
    // A run's last vector may spill into the next run's first, so that one's panel comes later.
    share_range(panels, run_ == padded_run_ ? work : 0, [&](int64_t begin, int64_t end) {
      for (int64_t panel = end; panel-- > begin;) {
        for (const Patch& patch : spans_[panel * spans_.size() / panels]) {
          run(patch, panel * kTileVectors, bordered, count, out);
        }
      }
    });
  }

 private:
  // A rectangle of windows in each image, whose sums run over the same words.
  struct Patch {
    int64_t height, width;
    Offsets rows, out_rows;
    std::vector<Stretch> stretches;

    // Adds words [begin, end) to its sums. Blocks start at the same words in every patch, so that
    // skipping zeros changes no bit.
    void take(int64_t begin, int64_t end) {
      constexpr int64_t kBlock = 256;
      for (int64_t stop; begin < end; begin = stop) {
        stop = lesser(end, (begin / kBlock + 1) * kBlock);
        const bool starts = !stretches.empty() && stretches.back().begin / kBlock < begin / kBlock;
        if (starts || stretches.empty() || stretches.back().end < begin) {
          stretches.push_back({begin, stop, starts});
        }
        stretches.back().end = stop;
      }
    }
  };

  std::vector<Patch> patches(Range lines, Range across, int64_t images) const {
    const Level from = up_ ? small_ : big_;
    const Layout in = from.bordered();
    const int64_t side = up_ ? 2 : 4, stride = up_ ? 1 : 2, channels = from.channels;
    const auto cut = [&](Range windows, int64_t length, int64_t breadth, bool possible) {
      constexpr int64_t kFewestRows = 8;  // of a patch along an edge
      return possible && channels >= 8 && images * breadth >= kFewestRows
                 ? bands(windows, side, stride, length)
                 : std::vector<Band>{{windows, {0, side}}};
    };
    const bool columns_apart = run_ == padded_run_ && channels % kPerWord<T> == 0;
    std::vector<Patch> found;
    for (const Band& y : cut(lines, from.height, across.size(), true)) {
      for (const Band& x : cut(across, from.width, y.windows.size(), columns_apart)) {
        const int64_t height = y.windows.size(), width = x.windows.size();
        const auto offsets = [&](int64_t image, int64_t down, int64_t right) {
          return grid({{images, image}, {height, down}, {width, right}},
                      y.windows.begin * down + x.windows.begin * right);
        };
        Patch patch{height, width, offsets(in.image, stride * in.line, stride * channels),
                    offsets(sums.image, (1 + up_) * sums.line, run_)};
        for (int64_t tap = y.taps.begin * side; tap < y.taps.end * side; tap += side) {
          patch.take((tap + x.taps.begin) * channels / kPerWord<T>,
                     (tap + x.taps.end) * channels / kPerWord<T>);
        }
        found.push_back(std::move(patch));
      }
    }
    return found;
  }

  void run(const Patch& patch, int64_t first, const T* bordered, int64_t count, A* out) const {
    const int vectors = lesser(kTileVectors, vectors_ - first);
    const int64_t lines = count * patch.height, depth = steps_.size();
    const int64_t work = product_work(lines * patch.width * depth * vectors * kLanes<T>);
    share_range(lines, work, [&](int64_t begin, int64_t end) {
      const Sweep<T> sweep{bordered,
                           &patch.rows[begin * patch.width],
                           steps_.data(),
                           (end - begin) * patch.width,
                           patch.stretches.data(),
                           int64_t(patch.stretches.size()),
                           panels_ + first * depth,
                           vectors,
                           out,
                           &patch.out_rows[begin * patch.width],
                           &halves_[2 * first],
                           false};
      sweep.run();
    });
  }

  Level big_, small_;
  bool up_;
  int64_t run_, padded_run_, vectors_;
  Offsets steps_, halves_;
  std::vector<std::vector<Patch>> spans_;
  const Sums<T>* panels_ = nullptr;
};

}  // namespace groupdis

#include "data/packing.hpp"

#include <algorithm>
#include <set>
#include <utility>

namespace zt::data {
namespace {

constexpr std::size_t window_examples = 16384;

}  // namespace

Packer::Packer(std::int64_t sequence_length, Packing packing, bool pairs, std::function<void(const Piece&)> place)
    : sequence_length_(sequence_length),
      packing_(packing),
      pairs_(pairs),
      items_per_row_(max_examples_per_row / (pairs ? 2 : 1)),
      place_(std::move(place)) {}

void Packer::add(std::int64_t part, std::span<const FlaggedToken> tokens) {
  if (part != example_.part) {
    end_example();
    example_.part = part;
    next_token_ = 0;
  }
  for (const FlaggedToken token : tokens) {
    if ((token & begins_flag) != 0) {
      end_example();
      example_.first_token = next_token_;
    }
    // Nothing predicts an example's first token.
    if ((token & trained_flag) != 0 && example_tokens_ > 0) {
      if (example_tokens_ <= sequence_length_) {
        ++example_.labels;
      } else {
        example_lost_labels_ = true;
      }
    }
    ++example_tokens_;
    ++next_token_;
  }
}

void Packer::end_example() {
  if (example_tokens_ == 0) return;
  example_.positions = static_cast<std::int32_t>(std::min(example_tokens_ - 1, sequence_length_));
  if (pairs_) {
    take_half_of_pair();
  } else {
    ++counts_.examples;
    if (example_lost_labels_) ++counts_.truncated;
    if (example_.labels == 0) ++counts_.label_free;
    if (example_.labels > 0 || packing_ == Packing::none) waiting_.push_back({example_});
  }
  example_ = {.part = example_.part};
  example_tokens_ = 0;
  example_lost_labels_ = false;
  if (waiting_.size() == window_examples) pack_waiting();
}

void Packer::take_half_of_pair() {
  if (!chosen_) {
    chosen_ = example_;
    return;
  }
  const Item pair{*chosen_, example_};
  chosen_.reset();
  ++counts_.examples;
  if (pair.positions() > sequence_length_) {
    ++counts_.truncated;
  } else if (pair.first.labels == 0 || example_.labels == 0) {
    ++counts_.label_free;
  } else {
    waiting_.push_back(pair);
  }
}

std::int64_t Packer::assign_in_order() {
  std::int64_t rows = 0;
  std::int64_t room = 0;
  int items = 0;
  for (Item& item : waiting_) {
    if (packing_ == Packing::none || item.positions() > room || items == items_per_row_) {
      ++rows;
      room = sequence_length_;
      items = 0;
    }
    item.row = rows - 1;
    room -= item.positions();
    ++items;
  }
  return rows;
}

std::int64_t Packer::assign_tightly() {
  std::ranges::stable_sort(waiting_, std::greater<>(), &Item::positions);
  std::set<std::pair<std::int64_t, std::int64_t>> rooms;  // Free positions, and the row that has them.
  std::vector<int> items;
  for (Item& item : waiting_) {
    std::int64_t room = sequence_length_;
    if (const auto fitting = rooms.lower_bound({item.positions(), 0}); fitting != rooms.end()) {
      room = fitting->first;
      item.row = fitting->second;
      rooms.erase(fitting);
    } else {
      item.row = std::ssize(items);
      items.push_back(0);
    }
    if (++items[item.row] < items_per_row_) rooms.emplace(room - item.positions(), item.row);
  }
  std::ranges::stable_sort(waiting_, {}, &Item::row);
  return std::ssize(items);
}

void Packer::pack_waiting() {
  const std::int64_t rows = packing_ == Packing::tight ? assign_tightly() : assign_in_order();
  for (Item& item : waiting_) {
    item.first.row = counts_.rows + item.row;
    place_(item.first);
    if (!item.second) continue;
    item.second->row = item.first.row;
    place_(*item.second);
  }
  counts_.rows += rows;
  waiting_.clear();
}

PackingCounts Packer::finish() {
  end_example();
  pack_waiting();
  return counts_;
}

}  // namespace zt::data

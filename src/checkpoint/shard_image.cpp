#include "checkpoint/shard_image.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "checkpoint/safetensors.hpp"

namespace zt {

ShardImage::ShardImage(const std::vector<Piece>& pieces, bool frozen) {
  std::vector<std::size_t> order(pieces.size());
  std::iota(order.begin(), order.end(), std::size_t{0});
  std::erase_if(order, [&](std::size_t i) { return pieces[i].elements.empty() || pieces[i].frozen != frozen; });
  // Wider elements come first, so that every piece is aligned without padding, which safetensors forbids.
  std::ranges::sort(order, {}, [&](std::size_t i) { return std::pair(-size_of(pieces[i].dtype), i); });
  std::vector<StoredTensor> stored;
  for (const std::size_t i : order) {
    const Piece& piece = pieces[i];
    stored.push_back({fmt::format("{}/{}/{}:{}", piece.kind, piece.name, piece.elements.begin, piece.elements.end),
                      piece.nf4_block > 0 ? "I32" : stored_name_of(piece.dtype),
                      {stored_count(piece)},
                      {0, stored_count(piece) * size_of(piece.dtype)}});
  }
  header = lay_out_safetensors(stored);
  for (std::size_t i = 0; i < order.size(); ++i) places.push_back({order[i], pieces[order[i]].dtype, stored[i].bytes});
  bytes = stored.empty() ? std::ssize(header) : stored.back().bytes.end;
}

void ShardImage::for_each_piece(Range range, std::span<std::byte> memory, const FillPiece& visit) const {
  auto place =
      std::ranges::partition_point(places, [&](const Place& earlier) { return earlier.bytes.end <= range.begin; });
  for (; place != places.end() && place->bytes.begin < range.end; ++place) {
    const Range part = overlap(range, place->bytes);
    const std::int64_t width = size_of(place->dtype);
    const Range within{(part.begin - place->bytes.begin) / width, (part.end - place->bytes.begin) / width};
    visit(place->piece, within, {memory.data() + (part.begin - range.begin), place->dtype, within.size()});
  }
}

void ShardImage::fill(Range range, std::span<std::byte> into, const FillPiece& fill_piece) const {
  if (const Range part = overlap(range, {0, std::ssize(header)}); !part.empty())
    std::memcpy(into.data(), header.data() + part.begin, part.size());
  for_each_piece(range, into, fill_piece);
}

}  // namespace zt

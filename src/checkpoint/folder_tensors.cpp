#include "checkpoint/folder_tensors.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "checkpoint/manifest.hpp"

namespace zt {
namespace {

using Form = FolderTensor::Form;
using Shape = std::vector<std::int64_t>;

constexpr std::int64_t mxfp4_block = 32;

std::int64_t elements_of(const FolderTensor& tensor) { return count_elements(tensor.tensor.shape).value_or(0); }

bool is_bytes(const FolderTensor& tensor, std::string_view dtype, std::size_t dimensions) {
  return tensor.tensor.dtype == dtype && tensor.tensor.shape.size() == dimensions &&
         tensor.tensor.bytes.size() == elements_of(tensor);
}

std::vector<std::uint8_t> read_raw(const FolderTensor& tensor, Range range) {
  std::vector<std::uint8_t> bytes(range.size());
  File(tensor.file.path, File::Mode::read)
      .read_at(tensor.tensor.bytes.begin + range.begin, std::as_writable_bytes(std::span(bytes)));
  tensor.file.require_unchanged();
  return bytes;
}

/// A float of a sign, some bits of exponent and some of mantissa, which has no infinities.
float small_float(unsigned bits, int exponent_bits, int mantissa_bits) {
  const auto exponent = static_cast<int>(bits >> mantissa_bits) % (1 << exponent_bits);
  const unsigned mantissa = (bits % (1U << mantissa_bits)) + (exponent > 0 ? 1U << mantissa_bits : 0);
  const float size = std::ldexp(static_cast<float>(mantissa),
                                std::max(exponent, 1) - ((1 << (exponent_bits - 1)) - 1) - mantissa_bits);
  return bits >> (exponent_bits + mantissa_bits) != 0 ? -size : size;
}

std::array<float, 256> table_of(float (*value)(unsigned)) {
  std::array<float, 256> table{};
  for (unsigned bits = 0; bits < table.size(); ++bits) table.at(bits) = value(bits);
  return table;
}

void widen_fp8(const FolderTensor& tensor, Range elements, std::span<float> into) {
  static const auto e4m3 = table_of([](unsigned bits) { return bits % 128 == 127 ? NAN : small_float(bits, 4, 3); });
  const FolderTensor& stored_scales = tensor.parts[1];
  std::vector<float> scales(elements_of(stored_scales));
  FolderTensorReader().read(stored_scales, {0, std::ssize(scales)}, {scales.data(), DType::f32, std::ssize(scales)});
  const std::vector<std::uint8_t> bytes = read_raw(tensor.parts[0], elements);
  const std::int64_t columns = tensor.tensor.shape[1];
  for (std::int64_t at = elements.begin; at < elements.end;) {
    const std::int64_t column = at % columns;
    const float scale =
        scales[(at / columns / tensor.block[0] * stored_scales.tensor.shape[1]) + (column / tensor.block[1])];
    const std::int64_t end =
        std::min(elements.end, at - column + std::min(columns, round_up(column + 1, tensor.block[1])));
    for (; at < end; ++at) into[at - elements.begin] = e4m3[bytes[at - elements.begin]] * scale;
  }
}

/// Puts one tensor in the place of others.
void join(FolderTensors& tensors, const std::vector<std::string>& names, const std::string& name, const Shape& shape,
          Form form, std::array<std::int64_t, 2> block = {}) {
  const FolderTensor& first = tensors.at(names.front());
  const std::string dtype = form == Form::stacked ? first.tensor.dtype : stored_name_of(DType::bf16);
  const std::int64_t width = size_of(floating_dtype(dtype).value_or(DType::u8));
  FolderTensor whole{{name, dtype, shape, {0, count_elements(shape).value_or(0) * width}}, first.file, form, {}, block};
  for (const std::string& part : names) whole.parts.push_back(std::move(tensors.extract(part).mapped()));
  tensors.insert_or_assign(name, std::move(whole));
}

std::vector<std::string> stems_of(const FolderTensors& tensors, const std::string& ending) {
  std::vector<std::string> stems;
  for (const auto& [name, tensor] : tensors) {
    if (name.ends_with(ending)) stems.push_back(name.substr(0, name.size() - ending.size()));
  }
  return stems;
}

}  // namespace

void join_scales(FolderTensors& tensors, std::array<std::int64_t, 2> fp8_block) {
  for (const std::string& name : stems_of(tensors, "_scale_inv")) {
    if (!tensors.contains(name) || !is_bytes(tensors.at(name), "F8_E4M3", 2)) continue;
    const Shape shape = tensors.at(name).tensor.shape;
    const StoredTensor& scales = tensors.at(name + "_scale_inv").tensor;
    if (!floating_dtype(scales.dtype) ||
        scales.shape != Shape{ceil_div(shape[0], fp8_block[0]), ceil_div(shape[1], fp8_block[1])}) {
      throw InputError(
          "{}: {:.200} does not hold a float for each block of {} x {}; check weight_block_size in config.json",
          tensors.at(name).file.path.string(), scales.name, fp8_block[0], fp8_block[1]);
    }
    join(tensors, {name, name + "_scale_inv"}, name, shape, Form::fp8, fp8_block);
  }
  for (const std::string& name : stems_of(tensors, "_scales")) {
    const auto values = tensors.find(name + "_blocks");
    if (values == tensors.end() || !is_bytes(values->second, "U8", 4) ||
        !is_bytes(tensors.at(name + "_scales"), "U8", 3))
      continue;
    const Shape shape = tensors.at(name + "_scales").tensor.shape;
    if (values->second.tensor.shape == Shape{shape[0], shape[1], shape[2], mxfp4_block / 2})
      join(tensors, {name + "_blocks", name + "_scales"}, name, {shape[0], shape[2] * mxfp4_block, shape[1]},
           Form::mxfp4);
  }
}

bool stack_slices(FolderTensors& tensors, const Slices& slices,
                  const std::function<bool(const std::string&)>& is_apart) {
  bool any = false;
  for (const auto& [last_name, parts] : slices) {
    // Either of two experts shows that a module has them apart.
    std::set<std::string> modules;
    for (const std::int64_t expert : {0, 1}) {
      for (const std::string& module : stems_of(tensors, name_of_slice("", expert, parts.front())))
        modules.insert(module);
    }
    for (const std::string& module : modules) {
      const std::string name = fmt::format("{}.{}", module, last_name);
      const FolderTensor& known = tensors.lower_bound(module + ".0.")->second;
      if (is_apart(name_of_slice(name, 0, parts.front()))) continue;
      const auto has_expert = [&](std::int64_t expert) {
        const std::string start = fmt::format("{}.{}.", module, expert);
        const auto found = tensors.lower_bound(start);
        return found != tensors.end() && found->first.starts_with(start);
      };
      std::vector<std::string> names;
      std::int64_t experts = 0;
      for (; has_expert(experts) || has_expert(experts + 1); ++experts) {
        for (const std::string& part : parts) {
          const auto next = tensors.find(names.emplace_back(name_of_slice(name, experts, part)));
          const auto is_like = [&](const StoredTensor& own, const StoredTensor& first) {
            return own.shape.size() == 2 && own.shape == first.shape && own.dtype == first.dtype;
          };
          if (next != tensors.end() && is_like(next->second.tensor, tensors.at(names.front()).tensor)) continue;
          throw InputError("{}: tensor {:.200} is {}; fetch or convert the model again",
                           known.file.path.parent_path().string(), names.back(),
                           next == tensors.end() ? "missing from the weights"
                                                 : "unlike the first expert's in its shape, its dtype or its scales");
        }
      }
      const StoredTensor first = tensors.at(names.front()).tensor;
      join(tensors, names, name, {experts, first.shape[0] * std::ssize(parts), first.shape[1]}, Form::stacked);
      any = true;
    }
  }
  return any;
}

void FolderTensorReader::read(const FolderTensor& tensor, Range elements, Elements into) {
  if (tensor.form == Form::plain) {
    const DType dtype = floating_dtype(tensor.tensor.dtype).value_or(DType::f32);
    read_elements(File(tensor.file.path, File::Mode::read),
                  tensor.tensor.bytes.begin + (elements.begin * size_of(dtype)), dtype, into);
    return tensor.file.require_unchanged();
  }
  if (tensor.form == Form::stacked) {
    const std::int64_t size = elements_of(tensor.parts.front());
    for (std::int64_t part = elements.begin / size; part * size < elements.end; ++part) {
      const Range shared = overlap(elements, Range{0, size}.shifted(part * size));
      read(tensor.parts[part], shared.shifted(-part * size), into.slice(shared.shifted(-elements.begin)));
    }
    return;
  }
  std::vector<float> wide(elements.size());
  tensor.form == Form::fp8 ? widen_fp8(tensor, elements, wide) : widen_mxfp4(tensor, elements, wide);
  convert_on_host(wide.data(), DType::f32, into);
}

void FolderTensorReader::widen_mxfp4(const FolderTensor& tensor, Range elements, std::span<float> into) {
  static const auto e2m1 = table_of([](unsigned bits) { return small_float(bits % 16, 2, 1); });
  static const auto e8m0 = table_of([](unsigned bits) { return std::ldexp(1.0F, static_cast<int>(bits) - 127); });
  const std::int64_t rows = tensor.tensor.shape[1];
  const std::int64_t columns = tensor.tensor.shape[2];
  for (std::int64_t at = elements.begin; at < elements.end;) {
    const std::int64_t matrix = at / (rows * columns);
    if (held_ != std::pair(&tensor, matrix)) {
      const auto bytes_of = [&](std::int64_t size) { return Range{0, size}.shifted(matrix * size); };
      held_values_ = read_raw(tensor.parts[0], bytes_of(rows * columns / 2));
      held_scales_ = read_raw(tensor.parts[1], bytes_of(rows * columns / mxfp4_block));
      held_ = {&tensor, matrix};
    }
    const std::int64_t end = std::min(elements.end, round_up(at + 1, columns));
    for (std::int64_t stored = (at % columns * rows) + (at / columns % rows); at < end; ++at, stored += rows)
      into[at - elements.begin] =
          e2m1[held_values_[stored / 2] >> (stored % 2 * 4)] * e8m0[held_scales_[stored / mxfp4_block]];
  }
}

}  // namespace zt

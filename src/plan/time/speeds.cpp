#include "plan/time/speeds.hpp"

#include <algorithm>
#include <cmath>

namespace zt {
namespace {

constexpr double tera = 1e12;
constexpr double giga = 1e9;
constexpr double micro = 1e-6;

double teraflops_in(const Hardware::Teraflops& teraflops, const PrecisionConfig& precision) {
  if (precision.dtype != DType::f32) return precision.dtype == DType::bf16 ? teraflops.bf16 : teraflops.fp16;
  return precision.tf32 && teraflops.tf32 > 0 ? teraflops.tf32 : teraflops.fp32;
}

}  // namespace

TeamShape shape_of(const Mesh& mesh, Axes axes, int rank, int ranks_per_node) {
  const std::vector<int> members = mesh.members(axes, rank);
  const auto on_node =
      std::ranges::count_if(members, [&](int member) { return member / ranks_per_node == rank / ranks_per_node; });
  return {static_cast<int>(members.size()), static_cast<int>(on_node)};
}

Speeds::Speeds(const Hardware& hardware, const Config& config, double slowdown)
    : hardware_(hardware),
      slowdown_(slowdown),
      product_flops_(tera * teraflops_in(hardware.teraflops, config.precision)),
      narrow_(config.precision.dtype != DType::f32) {
  if (!hardware.cuda) {
    const double cores = hardware.processor.units;
    const int ranks = config.launch.nproc_per_node;
    threads_ = config.run.threads > 0 ? config.run.threads : std::max(1.0, std::floor(cores / ranks));
    threads_per_core_ = ranks * threads_ / cores;
  }
  scale_ = threads_ * std::pow(hardware.processor.thread_efficiency, std::log2(threads_)) / slowdown;
}

double Speeds::flops_per_second(Arithmetic arithmetic) const {
  const Hardware::Efficiency& efficiency = hardware_.efficiency;
  const Hardware::Teraflops& teraflops = hardware_.teraflops;
  if (arithmetic == Arithmetic::attention) return efficiency.attention * product_flops_;
  if (arithmetic == Arithmetic::fp32_attention) return efficiency.fp32_attention * tera * teraflops.fp32;
  if (arithmetic == Arithmetic::fp8_product && teraflops.fp8 > 0) return efficiency.fp8_products * tera * teraflops.fp8;
  // On a GPU, the experts' products in fp32 use no tensor cores.
  if (arithmetic == Arithmetic::experts) return efficiency.experts * (narrow_ ? product_flops_ : tera * teraflops.fp32);
  return efficiency.products * product_flops_;
}

double Speeds::compute(std::span<const Work> work) const {
  const double bandwidth = giga * hardware_.memory.gigabytes_per_second;
  const Hardware::Efficiency& efficiency = hardware_.efficiency;
  double seconds = 0;
  int kernels = 0;
  for (const Work& one : work) {
    kernels += one.kernels;
    seconds += one.arithmetic == Arithmetic::slight
                   ? one.bytes / (efficiency.kernels * bandwidth)
                   : (one.flops / flops_per_second(one.arithmetic)) + (one.bytes / (efficiency.operands * bandwidth));
  }
  return (seconds / scale_) + (slowdown_ * kernels * micro * hardware_.processor.launch_microseconds);
}

double Speeds::stream(double bytes, Tier tier) const {
  if (tier != Tier::device && hardware_.cuda) return bytes / (giga * hardware_.host.memory_gigabytes_per_second);
  return (bytes / (scale_ * hardware_.efficiency.streams * giga * hardware_.memory.gigabytes_per_second)) +
         (slowdown_ * micro * hardware_.processor.launch_microseconds);
}

double Speeds::move(double bytes) const {
  return hardware_.cuda ? sending({hardware_.host.link_gigabytes_per_second}, bytes) : stream(2 * bytes);
}

double Speeds::update(double elements, const UpdateKind& kind) const {
  double seconds = stream(elements * ((2 * kind.state_bytes) + kind.other_bytes), kind.state_in);
  if (kind.state_in == Tier::disk)
    seconds += 2 * elements * kind.state_bytes / (giga * hardware_.host.disk_gigabytes_per_second);
  if ((kind.state_in == Tier::device) != (kind.weights_in == Tier::device))
    seconds += move(elements * size_of(kind.state_in == Tier::device && narrow_ ? DType::bf16 : DType::f32));
  return seconds;
}

double Speeds::sending(const Link& link, double bytes) const {
  return slowdown_ * bytes / (hardware_.efficiency.links * giga * link.gigabytes_per_second);
}

double Speeds::hops(double within, double between) const {
  return slowdown_ * micro *
         (hardware_.processor.launch_microseconds + (within * hardware_.node.latency_microseconds) +
          (between * hardware_.network.latency_microseconds));
}

double Speeds::ring_sending(TeamShape team, double bytes) const {
  const double sent = bytes * (team.ranks - 1) / team.ranks;
  const double within = team.on_node > 1 ? sending(hardware_.node, sent) : 0;
  // NCCL leads a ring out through each of the node's members. A CPU sends each part straight to each peer.
  const double leaving = hardware_.cuda ? sent / team.on_node : bytes * (team.ranks - team.on_node) / team.ranks;
  return team.on_node < team.ranks ? std::max(within, sending(hardware_.network, leaving)) : within;
}

double Speeds::ring(TeamShape team, double bytes) const {
  const int crossings = (team.ranks / team.on_node) - 1;
  return hops(team.ranks - 1 - crossings, crossings) + ring_sending(team, bytes);
}

double Speeds::all_reduce(TeamShape team, double bytes) const {
  // Up and down a tree of the nodes.
  return hops(2 * (team.on_node - 1), 2 * std::log2(team.ranks / team.on_node)) + (2 * ring_sending(team, bytes));
}

double Speeds::all_to_all(TeamShape team, double bytes) const {
  const double part = bytes / team.ranks;
  const int far = team.ranks - team.on_node;
  return hops(1, far > 0 ? 1 : 0) + stream(2 * part) +
         std::max(sending(hardware_.node, part * (team.on_node - 1)), sending(hardware_.network, part * far));
}

double Speeds::redistribute(Redistribution::Kind kind, TeamShape team, double bytes) const {
  return kind == Redistribution::Kind::all_to_all ? all_to_all(team, bytes) : ring(team, bytes);
}

double Speeds::message(bool crosses_nodes, double bytes) const {
  return crosses_nodes ? hops(0, 1) + sending(hardware_.network, bytes) : hops(1, 0) + sending(hardware_.node, bytes);
}

}  // namespace zt

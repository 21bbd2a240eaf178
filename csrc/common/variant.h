// Every compiled kernel has a name and a launch count, so that tests can show which ones ran.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace ditfuse {

class Variant {
 public:
  explicit Variant(std::string name) : name_(std::move(name)) { all().push_back(this); }

  void count_launch() { launches_.fetch_add(1, std::memory_order_relaxed); }

  static std::map<std::string, uint64_t> launch_counts() {
    std::map<std::string, uint64_t> counts;
    for (const Variant* variant : all()) counts[variant->name_] = variant->launches_;
    return counts;
  }

 private:
  static std::vector<const Variant*>& all() {
    static std::vector<const Variant*> variants;
    return variants;
  }

  std::string name_;
  std::atomic<uint64_t> launches_{0};
};

// These are constructed when the extension loads, so a kernel is listed even if it never ran.
template <class Program>
inline Variant cpu_variant{"cpu/" + Program::name()};

template <class Program, class Tile>
inline Variant cuda_variant{"cuda/" + Program::name() + "/" + Tile::name()};

}  // namespace ditfuse

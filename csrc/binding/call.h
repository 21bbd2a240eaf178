// One call of an op. A binding takes three steps, in this order, and so inherits the rules that
// hold for every op:
//   1. input(), floats(), ... and result() check the arguments; nothing has been written yet.
//   2. stream() and operand() make operands, copying the rare layout that kernels cannot address.
//   3. run() launches on the tensors' device and its current stream.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <array>
#include <initializer_list>
#include <sstream>
#include <utility>

#include "binding/runtime.h"
#include "binding/view.h"

namespace ditfuse {

struct Result {
  Tensor tensor;  // what the caller gets
  Layout layout;  // where the kernel writes
  bool spare;     // new and unused, so it can hold a copy of an input until the kernel runs
};

class Call {
 public:
  // `lead` names the argument whose device the others must share.
  Call(const char* op, const char* lead_name, const Tensor& lead);

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    message << "ditfuse." << op_ << ": ";
    (message << ... << parts);
    throw std::runtime_error(message.str());
  }

  const Device& device() const { return device_; }

  // Of any dtype that a DType names. The references last as long as the Call.
  const View& input(const char* name, const Tensor& tensor);
  // float16, bfloat16 or float32.
  const View& floats(const char* name, const Tensor& tensor);
  const View& floats(const char* name, const OptionalTensor& tensor);
  const View& integers(const char* name, const OptionalTensor& tensor);

  // An incoming gradient, which has the shape of the result that it is for.
  const View& gradient(const char* name, const OptionalTensor& tensor, const View& like);

  void require_same_shape(const View& view, const View& like) const;
  void require_vector(const View& view, int64_t size) const;
  void require_rows(const char* name, int64_t rows) const;
  void require_eps(double eps) const;

  // Checks `given`, or allocates when there is none. Call it after all the inputs. The kernel may
  // overwrite the very elements of an input in `replaces`; any other overlap goes through a copy.
  Result result(const char* name, const OptionalTensor& given, const Layout& like,
                std::initializer_list<const View*> replaces = {});
  Result result(DType dtype, Axes shape);

  // An activation with neighbouring columns next to each other in memory: the view itself, or a
  // copy, made in `scratch` if that is spare. The kernel must allow `scratch` to replace the view.
  Layout stream(const View& view, Result& scratch);
  Layout stream(const View& view);
  // Contiguous, and lasting as long as the Call.
  Layout scratch(DType dtype, Axes shape);
  // Makes a tensor last as long as the Call.
  void keep(Tensor tensor) { scratch_.push_back(std::move(tensor)); }
  // With contiguous rows, and lasting as long as the Call.
  Layout copy(const Layout& layout);
  // Of a layout whose last axis holds the columns.
  Operand operand(const Layout& layout);
  Operand operand(const View& view) {
    return view.present() ? operand(static_cast<const Layout&>(view)) : Operand{};
  }

  template <class Parameters>
  void run(const Parameters& parameters) {
    launch(parameters);
    copy_out();
  }

 private:
  template <class Parameters>
  void launch(const Parameters& parameters) const {
    if (!device_.is_cuda()) return run_cpu(parameters);
#if DITFUSE_CUDA
    run_cuda(parameters, stream_);
#endif
  }

  Layout checked_layout(const char* name, const Tensor& tensor) const;
  Layout scratch_like(const Layout& layout);
  Layout gather(const Layout& source, Layout target) const;
  void copy_out() const;

  static constexpr int kMaxInputs = 13;

  const char* op_;
  const char* lead_name_;
  Device device_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Stream stream_{};
  std::array<View, kMaxInputs> inputs_;
  int input_count_ = 0;
  std::vector<View> given_results_;
  std::vector<Tensor> scratch_;
  std::vector<std::pair<Tensor, Tensor>> copies_out_;  // target, source
};

}  // namespace ditfuse

// One call of an op. A binding goes through three steps, in this order, which gives every op the
// same checks, error texts and handling of overlaps:
//   1. floats(), integers(), ... and then result() check the arguments. Nothing is written yet.
//   2. make_dense() and operand() turn layouts into operands, and copy those few that the kernels
//      cannot address or would read slowly.
//   3. run() launches on the tensors' device and its current stream.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <deque>
#include <initializer_list>
#include <sstream>
#include <utility>

#include "binding/runtime.h"
#include "binding/view.h"

namespace ditfuse {

struct Result {
  Tensor tensor;  // what the caller gets
  Layout layout;  // where the kernel writes
  bool spare;     // newly allocated, so it can hold a copy of an input until the kernel runs
};

class Call {
 public:
  // `anchor` is the argument whose device all the others must be on.
  Call(const char* op, const char* anchor_name, const Tensor& anchor);

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    message << "ditfuse." << op_ << ": ";
    (message << ... << parts);
    throw std::runtime_error(message.str());
  }

  const Device& device() const { return device_; }

  // Checks an input of any dtype. The references that these functions return last as long as the
  // Call, and an argument that is None gives a View that is not present().
  const View& input(const char* name, const Tensor& tensor);
  // These also require float16, bfloat16 or float32, or any integer type.
  const View& floats(const char* name, const Tensor& tensor);
  const View& floats(const char* name, const OptionalTensor& tensor);
  const View& integers(const char* name, const OptionalTensor& tensor);

  // An incoming gradient, which must have the shape of `like`.
  const View& gradient(const char* name, const OptionalTensor& tensor, const View& like);

  void require_same_shape(const View& view, const View& like) const;
  void require_vector(const View& view, int64_t size) const;
  void require_rows(const char* name, int64_t rows) const;
  // What the row engine needs of x, whose rows it makes `more_columns` wider.
  void require_row_shape(const View& x, int64_t more_columns = 0) const;
  void require_eps(double eps) const;

  // Checks the caller's `out` tensor, or allocates one if none is given. Call it after all the
  // inputs have been checked. `replaces` lists the inputs that the kernel can overwrite in place,
  // element for element. With any other overlap, the kernel writes to a temporary that run() copies
  // out.
  Result result(const char* name, const OptionalTensor& given, const Layout& like,
                std::initializer_list<const View*> replaces = {});
  Result result(DType dtype, Axes shape);
  // Allocates a result with these strides, which must leave no gaps.
  Result result(Layout layout);

  // The two halves of result(), for an op that chooses its temporary's layout. The first returns
  // nothing if `given` overlaps an input that the kernel cannot replace.
  std::optional<Layout> check_result(const char* name, const Tensor& given, const Layout& like,
                                     std::initializer_list<const View*> replaces);
  void copy_after_run(Tensor target, Tensor source) {
    copies_out_.emplace_back(std::move(target), std::move(source));
  }

  // Returns the view if its columns are contiguous, and otherwise a contiguous copy. To save memory
  // the copy goes into `scratch` if that is spare, so the kernel must be able to overwrite this
  // input in place with that result.
  Layout make_dense(const View& view, Result& scratch);
  Layout make_dense(const View& view);
  // Allocates contiguous memory that lasts as long as the Call.
  Layout scratch(DType dtype, Axes shape);
  // Makes a tensor last as long as the Call.
  void keep(Tensor tensor) { scratch_.push_back(std::move(tensor)); }
  // Copies a layout into scratch memory. A value that is broadcast along the columns is copied
  // once.
  Layout copy(const Layout& layout);
  // The last axis becomes the columns. A layout with too many outer strides is copied first.
  Operand operand(const Layout& layout);
  Operand operand(const View& view) {
    return view.present() ? operand(static_cast<const Layout&>(view)) : Operand{};
  }

  template <class Parameters>
  void run(const Parameters& parameters) {
    launch(parameters);
    copy_out();
  }

  // For the launches before an op's last, which is run().
  template <class Parameters>
  void launch(const Parameters& parameters) const {
    if (!device_.is_cuda()) return run_cpu(parameters);
#if DITFUSE_CUDA
    run_cuda(parameters, stream_);
#endif
  }

 private:
  Layout checked_layout(const char* name, const Tensor& tensor) const;
  Layout scratch_like(const Layout& layout);
  Layout gather(const Layout& source, Layout target) const;
  void copy_out() const;

  const char* op_;
  const char* anchor_name_;
  Device device_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Stream stream_{};
  std::deque<View> inputs_;  // a deque, because growing it must not move the Views handed out
  std::vector<View> given_results_;
  std::vector<Tensor> scratch_;
  std::vector<std::pair<Tensor, Tensor>> copies_out_;  // target, source
};

}  // namespace ditfuse

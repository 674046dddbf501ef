// The functions that XLA and Python call. Every array's type and shape is checked here, before a kernel sees it.
//
// A call has a list of integer settings, in the order in which cell.py or conv.py gives them.
#include <stdexcept>

#include "jobs.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace luxpy {
namespace {

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// Reads a call's integer settings in order, and checks the range of each.
class Settings {
 public:
  explicit Settings(ffi::Span<const Index> values) : values_(values) {}

  Index next(Index least = 1) {
    require(used_ < values_.size(), "too few settings");
    require(least <= values_[used_] && values_[used_] < Index{1} << 31, "a setting is out of range");
    return values_[used_++];
  }
  bool flag() { return next(0); }

 private:
  ffi::Span<const Index> values_;
  std::size_t used_ = 0;
};

// Reads a call's input and output buffers in order, and checks the dtype and shape of each.
class Arrays {
 public:
  using Shape = std::vector<Index>;

  Arrays(ffi::RemainingArgs inputs, ffi::RemainingRets outputs) : inputs_(inputs), outputs_(outputs) {}

  float* input(const Shape& shape) { return static_cast<float*>(next_input(ffi::F32, shape)); }
  const bool* mask(const Shape& shape) { return static_cast<const bool*>(next_input(ffi::PRED, shape)); }

  float* output(const Shape& shape) {
    auto found = outputs_.get<ffi::AnyBuffer>(used_outputs_++);
    require(found.has_value(), "too few results");
    return static_cast<float*>(checked(**found, ffi::F32, shape));
  }

  void require_no_more() const {
    require(used_inputs_ == inputs_.size() && used_outputs_ == outputs_.size(), "too many arrays");
  }

 private:
  ffi::RemainingArgs inputs_;
  ffi::RemainingRets outputs_;
  std::size_t used_inputs_ = 0, used_outputs_ = 0;

  void* next_input(ffi::DataType type, const Shape& shape) {
    auto found = inputs_.get<ffi::AnyBuffer>(used_inputs_++);
    require(found.has_value(), "too few arguments");
    return checked(*found, type, shape);
  }

  static void* checked(const ffi::AnyBuffer& array, ffi::DataType type, const Shape& shape) {
    const auto found = array.dimensions();
    require(array.element_type() == type, "an array has the wrong dtype");
    require(std::equal(shape.begin(), shape.end(), found.begin(), found.end()), "an array has the wrong shape");
    return array.untyped_data();
  }
};

// A call of a cell, as its settings describe it.
struct CellCall {
  CellJob job{};
  bool has_mask, returns_sequence;
  const Kernels* kernels;

  explicit CellCall(Settings& settings) {
    const Index lanes = settings.next();
    job.is_lstm = settings.flag(), job.reverse = settings.flag();
    has_mask = settings.flag(), returns_sequence = settings.flag();
    job.batch = settings.next(), job.steps = settings.next(), job.features = settings.next(),
    job.hidden = settings.next();
    require(double(job.batch) * job.steps * (job.features + job.hidden) < 1e15, "the arrays are too large");
    kernels = &kernels_for(lanes, job.hidden);
  }

  // The kept array holds the residuals for the backward pass, after a header of `kWidest` floats. The native forward
  // pass sets the header to 1. The formula in JAX returns only zeros, and the backward pass must then recompute them.
  Index kept_size() const { return kWidest + kernels->cell_kept_size(job); }

  template <class Next>
  void take_inputs(CellArrays& arrays, bool has_x, Next next) const {
    const Index gates = (job.is_lstm ? 4 : 3) * job.hidden;
    if (has_x) arrays.x = next({job.batch, job.steps, job.features});
    for (int part = 0; part <= job.is_lstm; ++part) arrays.carry[part] = next({job.batch, job.hidden});
    arrays.weight = {next({job.features, gates}), next({job.hidden, gates})};
    arrays.bias = {next({gates}), next({gates})};
  }

  template <class Next>
  void take_outputs(CellArrays& arrays, Next next) const {
    if (returns_sequence) arrays.y = next({job.batch, job.steps, job.hidden});
    for (int part = 0; part <= job.is_lstm; ++part) arrays.last[part] = next({job.batch, job.hidden});
  }
};

void cell(Settings& settings, Arrays& arrays, const ForEach& for_each) {
  const auto input = [&](const Arrays::Shape& shape) { return arrays.input(shape); };
  const auto output = [&](const Arrays::Shape& shape) { return arrays.output(shape); };
  CellCall call(settings);
  CellJob& job = call.job;
  const bool is_backward = settings.flag(), keeps = settings.flag(), wants_x = settings.flag();

  call.take_inputs(job.values, true, input);
  if (call.has_mask) job.mask = arrays.mask({job.batch, job.steps});
  if (!is_backward) {
    call.take_outputs(job.values, output);
    float* header = keeps ? arrays.output({call.kept_size()}) : nullptr;
    arrays.require_no_more();
    if (keeps) job.kept = std::fill_n(header, kWidest, 1.0f);
    return call.kernels->cell_forward(job, for_each);
  }
  float* header = arrays.input({call.kept_size()});
  call.take_outputs(job.gradients, input);
  call.take_inputs(job.gradients, wants_x, output);
  arrays.require_no_more();
  job.kept = header + kWidest;
  std::vector<float> own;
  if (header[0] != 1) {  // no residuals, as in one slice of a pullback that was created under vmap
    own.resize(call.kept_size() + job.batch * job.hidden * 2);
    job.kept = own.data();
    job.values.last = {own.data() + call.kept_size(), own.data() + call.kept_size() + job.batch * job.hidden};
    call.kernels->cell_forward(job, for_each);
  }
  call.kernels->cell_backward(job, for_each);
}

void conv(Settings& settings, Arrays& arrays, const ForEach& for_each) {
  ConvJob job{};
  const Index lanes = settings.next(), rank = settings.next();
  require(rank <= 3, "too many spatial axes");
  job.batch = settings.next(), job.in_features = settings.next(), job.out_features = settings.next();
  Arrays::Shape x = {job.batch}, weight, y = {job.batch};
  job.axes.fill({1, 1, 1, 1, 1, 0});
  for (Index axis = 3 - rank; axis < 3; ++axis) {
    job.axes[axis] = {settings.next(), settings.next(), settings.next(),
                      settings.next(), settings.next(), settings.next(0)};
    x.push_back(job.axes[axis].input), weight.push_back(job.axes[axis].kernel), y.push_back(job.axes[axis].output);
  }
  x.push_back(job.in_features), y.push_back(job.out_features);
  weight.insert(weight.end(), {job.in_features, job.out_features});
  const bool is_backward = settings.flag(), wants_x = settings.flag(), wants_weight = settings.flag();

  job.values.x = arrays.input(x), job.values.weight = arrays.input(weight);
  if (is_backward) job.gradients.y = arrays.input(y);
  if (!is_backward) job.values.y = arrays.output(y);
  if (is_backward && wants_x) job.gradients.x = arrays.output(x);
  if (is_backward && wants_weight) job.gradients.weight = arrays.output(weight);
  arrays.require_no_more();
  const Kernels& kernels = kernels_for(lanes, job.out_features);
  is_backward ? kernels.conv_backward(job, for_each) : kernels.conv_forward(job, for_each);
}

// Runs a kernel, and converts its exceptions to errors. An exception that reached XLA would end the process.
template <void (*kernel)(Settings&, Arrays&, const ForEach&)>
ffi::Error guarded(ffi::ThreadPool pool, ffi::Span<const Index> values, ffi::RemainingArgs inputs,
                   ffi::RemainingRets outputs) {
  try {
    Settings settings(values);
    Arrays arrays(inputs, outputs);
    kernel(settings, arrays, [&](Index count, double work, const auto& task) { for_each_on(pool, count, work, task); });
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("luxpy's native kernel refuses a call: ") + error.what());
  } catch (const std::exception&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                      "luxpy's native kernel ran out of memory. Use a smaller batch.");
  }
}

auto signature() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<ffi::Span<const Index>>("settings")
      .RemainingArgs()
      .RemainingRets();
}

}  // namespace
}  // namespace luxpy

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(luxpy_cell, luxpy::guarded<luxpy::cell>, luxpy::signature());
XLA_FFI_DEFINE_HANDLER_SYMBOL(luxpy_conv, luxpy::guarded<luxpy::conv>, luxpy::signature());

extern "C" int luxpy_most_lanes() { return luxpy::most_lanes(); }

// Returns the number of floats that a cell keeps for its backward pass, or -1 if the settings are refused.
extern "C" std::int64_t luxpy_cell_kept_size(const std::int64_t* values, int count) {
  try {
    luxpy::Settings settings(ffi::Span<const std::int64_t>(values, count));
    return luxpy::CellCall(settings).kept_size();
  } catch (const std::exception&) {
    return -1;
  }
}

#pragma GCC visibility pop

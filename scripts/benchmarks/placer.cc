// What a session does to a graph before it runs anything, on devices that need not exist.
// Built and called by placer.py.
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "tensorflow/core/common_runtime/device_factory.h"
#include "tensorflow/core/common_runtime/device_set.h"
#include "tensorflow/core/common_runtime/graph_execution_state.h"
#include "tensorflow/core/framework/device.h"
#include "tensorflow/core/graph/graph_partition.h"
#include "tensorflow/core/public/session_options.h"

namespace tf = tensorflow;

namespace {

constexpr uint64_t kIncarnation = 1;  // the partitioner refuses 0

// The placer asks a device only for its name and type.
class AbsentGpu : public tf::Device {
 public:
  explicit AbsentGpu(const std::string& name) : Device(nullptr, Describe(name)) {}
  absl::Status Sync() override { return absl::OkStatus(); }
  tf::Allocator* GetAllocator(tf::AllocatorAttributes) override { return tf::cpu_allocator(); }

 private:
  static tf::DeviceAttributes Describe(const std::string& name) {
    return BuildDeviceAttributes(name, tf::DEVICE_GPU, tf::Bytes(16LL << 30), {});
  }
};

struct Bytes {
  const char* data;
  size_t size;

  template <typename Proto>
  Proto Parse() const {
    Proto proto;
    proto.ParseFromArray(data, size);
    return proto;
  }
};

struct Host {
  const char* name;
  int gpus;
};

using Receiver = void (*)(const char*, size_t);

void Deliver(const std::string& text, Receiver receiver) { receiver(text.data(), text.size()); }

absl::Status Plan(Bytes graph, Bytes config, Bytes step, absl::Span<const Host> hosts,
                  Receiver on_graph) {
  tf::SessionOptions session;
  session.config = config.Parse<tf::ConfigProto>();
  std::vector<std::unique_ptr<tf::Device>> owned;
  for (const Host& host : hosts) {
    owned.push_back(tf::DeviceFactory::NewDevice("CPU", session, host.name));
    for (int index = 0; index < host.gpus; ++index) {
      owned.push_back(std::make_unique<AbsentGpu>(absl::StrCat(host.name, "/device:GPU:", index)));
    }
  }
  tf::DeviceSet devices;
  for (const auto& device : owned) devices.AddDevice(device.get());
  devices.set_client_device(owned.front().get());

  tf::GraphExecutionStateOptions options;
  options.device_set = &devices;
  options.session_options = &session;
  std::unique_ptr<tf::GraphExecutionState> placed;
  TF_RETURN_IF_ERROR(
      tf::GraphExecutionState::MakeForBaseGraph(graph.Parse<tf::GraphDef>(), options, &placed));
  tf::GraphDef whole;
  placed->full_graph()->ToGraphDef(&whole);
  Deliver(whole.SerializeAsString(), on_graph);
  if (step.size == 0) return absl::OkStatus();

  tf::BuildGraphOptions wanted;
  wanted.callable_options = step.Parse<tf::CallableOptions>();
  std::unique_ptr<tf::ClientGraph> pruned;
  TF_RETURN_IF_ERROR(placed->BuildGraph(wanted, &pruned));

  int names = 0;
  tf::PartitionOptions by_device;
  by_device.node_to_loc = [](const tf::Node* node) { return node->assigned_device_name(); };
  by_device.new_name = [&](const std::string& stem) { return absl::StrCat(stem, "/_", names++); };
  by_device.get_incarnation = [](const std::string&) { return kIncarnation; };
  by_device.flib_def = pruned->flib_def.get();
  std::unordered_map<std::string, tf::GraphDef> partitions;
  TF_RETURN_IF_ERROR(tf::Partition(by_device, &pruned->graph, &partitions));
  for (const auto& [device, partition] : partitions) {
    Deliver(partition.SerializeAsString(), on_graph);
  }
  return absl::OkStatus();
}

}  // namespace

// Gives `on_graph` the placed graph, then each partition of the step if there is one.
// The first host is the client.
extern "C" void plan(Bytes graph, Bytes config, Bytes step, const Host* hosts, size_t host_count,
                     Receiver on_graph, Receiver on_error) {
  absl::Status status = Plan(graph, config, step, {hosts, host_count}, on_graph);
  if (!status.ok()) Deliver(std::string(status.message()), on_error);
}

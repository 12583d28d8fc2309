// y = scale * max(x, 0)^2, as a TensorRT plugin for fp32 and fp16. examples/README.md says how to compile it.
#include <NvInferRuntime.h>
#include <cuda_fp16.h>

#include <cstring>
#include <string>

using namespace nvinfer1;

namespace example {

constexpr char kName[] = "SquaredRelu";  // the operator's type in the ONNX graph
constexpr char kVersion[] = "1";
constexpr int kThreads = 256;

template <typename T>
__global__ void squaredRelu(T const* x, T* y, int64_t count, float scale) {
    int64_t const index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (index < count) {
        float const positive = fmaxf(static_cast<float>(x[index]), 0.0F);
        y[index] = static_cast<T>(scale * positive * positive);
    }
}

template <typename T>
void launch(void const* x, void* y, int64_t count, float scale, cudaStream_t stream) {
    auto const blocks = static_cast<unsigned>((count + kThreads - 1) / kThreads);
    squaredRelu<<<blocks, kThreads, 0, stream>>>(static_cast<T const*>(x), static_cast<T*>(y), count, scale);
}

class Plugin final : public IPluginV2DynamicExt {
public:
    explicit Plugin(float scale) : mScale(scale) {}

    int32_t enqueue(PluginTensorDesc const* in, PluginTensorDesc const*, void const* const* inputs,
                    void* const* outputs, void*, cudaStream_t stream) noexcept override {
        int64_t count = 1;
        for (int32_t axis = 0; axis < in[0].dims.nbDims; ++axis) count *= in[0].dims.d[axis];
        if (count == 0) return 0;
        (in[0].type == DataType::kHALF ? launch<__half> : launch<float>)(inputs[0], outputs[0], count, mScale, stream);
        return cudaGetLastError() != cudaSuccess;
    }

    bool supportsFormatCombination(int32_t position, PluginTensorDesc const* tensors, int32_t, int32_t) noexcept override {
        PluginTensorDesc const& tensor = tensors[position];
        bool const isFloat = tensor.type == DataType::kFLOAT || tensor.type == DataType::kHALF;
        return isFloat && tensor.type == tensors[0].type && tensor.format == TensorFormat::kLINEAR;
    }

    int32_t getNbOutputs() const noexcept override { return 1; }
    DimsExprs getOutputDimensions(int32_t, DimsExprs const* inputs, int32_t, IExprBuilder&) noexcept override { return inputs[0]; }
    DataType getOutputDataType(int32_t, DataType const* types, int32_t) const noexcept override { return types[0]; }
    size_t getWorkspaceSize(PluginTensorDesc const*, int32_t, PluginTensorDesc const*, int32_t) const noexcept override { return 0; }
    void configurePlugin(DynamicPluginTensorDesc const*, int32_t, DynamicPluginTensorDesc const*, int32_t) noexcept override {}

    size_t getSerializationSize() const noexcept override { return sizeof mScale; }
    void serialize(void* buffer) const noexcept override { std::memcpy(buffer, &mScale, sizeof mScale); }

    IPluginV2DynamicExt* clone() const noexcept override {
        auto* copy = new Plugin(mScale);
        copy->setPluginNamespace(mNamespace.c_str());
        return copy;
    }
    int32_t initialize() noexcept override { return 0; }
    void terminate() noexcept override {}
    void destroy() noexcept override { delete this; }
    char const* getPluginType() const noexcept override { return kName; }
    char const* getPluginVersion() const noexcept override { return kVersion; }
    char const* getPluginNamespace() const noexcept override { return mNamespace.c_str(); }
    void setPluginNamespace(char const* name) noexcept override { mNamespace = name; }

private:
    float mScale;
    std::string mNamespace;
};

class Creator final : public IPluginCreator {
public:
    // The parser passes the node's attributes of these names.
    PluginFieldCollection const* getFieldNames() noexcept override { return &mFields; }

    IPluginV2* createPlugin(char const*, PluginFieldCollection const* given) noexcept override {
        return new Plugin(given->nbFields ? *static_cast<float const*>(given->fields[0].data) : 1.0F);
    }

    IPluginV2* deserializePlugin(char const*, void const* data, size_t size) noexcept override {
        float scale;
        if (size != sizeof scale) return nullptr;
        std::memcpy(&scale, data, size);
        return new Plugin(scale);
    }

    char const* getPluginName() const noexcept override { return kName; }
    char const* getPluginVersion() const noexcept override { return kVersion; }
    char const* getPluginNamespace() const noexcept override { return mNamespace.c_str(); }
    void setPluginNamespace(char const* name) noexcept override { mNamespace = name; }

private:
    PluginField mScale{"scale", nullptr, PluginFieldType::kFLOAT32, 1};
    PluginFieldCollection mFields{1, &mScale};
    std::string mNamespace;
};

}  // namespace example

// With these two entry points, TensorRT registers the plugin itself, and the library need not link against it.
extern "C" void setLoggerFinder(ILoggerFinder*) {}

extern "C" IPluginCreator* const* getPluginCreators(int32_t& count) {
    static example::Creator creator;
    static IPluginCreator* const creators[] = {&creator};
    count = 1;
    return creators;
}

// A plugin library that offers one creator, named by -DNAME. It needs no TensorRT headers: it declares the virtual
// functions of IPluginCreatorV3One in their order. The creator makes no plugin, as RTX has no plugin layers.
#include <cstdio>

struct Interface { char const* kind; int major, minor; };
struct Fields { int count; void const* fields; };

struct Creator {
    virtual int language() const { return 0; }
    virtual Interface interface() const { return {"PLUGIN CREATOR_V3ONE", 1, 0}; }
    virtual ~Creator() = default;
    virtual void* create(char const*, Fields const*, int) { return nullptr; }
    virtual Fields const* fields() { static Fields none{0, nullptr}; return &none; }
    virtual char const* name() const { return NAME; }
    virtual char const* version() const { return "1"; }
    virtual char const* space() const { return ""; }
};

extern "C" void setLoggerFinder(void*) {}

extern "C" Creator* const* getCreators(int& count) {
    static Creator creator;
    static Creator* const all[] = {&creator};
    std::printf("plugin %s loaded\n", NAME);
    std::fflush(stdout);
    count = 1;
    return all;
}

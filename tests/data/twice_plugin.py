"""A Python plugin file. Its creator makes no plugin, as RTX has no plugin layers."""


def register(trt):
    class Creator(trt.IPluginCreatorV3One):
        def __init__(self):
            super().__init__()
            self.name, self.plugin_version, self.plugin_namespace = "Twice", "1", ""
            self.field_names = trt.PluginFieldCollection([])

    trt.get_plugin_registry().register_creator(creator := Creator(), "")
    return creator

// Resize, place and normalise a batch of RGB images, with the arithmetic of Pillow or of OpenCV. Their pixels are what
// a model was trained and validated on, and no GPU library gives them. The caller defines Value, the input's C type.

enum Sampling { BILINEAR, BICUBIC, OPENCV };

// One row of the caller's table. The steps are in bytes, and turn an image upright.
struct Source {
    double address, width, height, x_step, y_step, x_gain, y_gain, x_offset, y_offset;
};

// The source's pixels along one axis that make one of the input's.
struct Taps {
    int first, count;
    float start, step, total;
    bool is_inside;
};

__device__ float filter(int sampling, float x) {
    x = fabsf(x);
    if (sampling == BILINEAR) return fmaxf(1 - x, 0);
    return x < 1 ? (1.5f * x - 2.5f) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5f : 0;
}

__device__ Taps taps(int sampling, int place, double size, double gain, double offset) {
    double centre = (place + 0.5 - offset) / gain, spread = fmax(1 / gain, 1.0);
    double reach = spread * (sampling == BICUBIC ? 2 : 1);
    Taps own = {0, 0, 0, (float)(1 / spread), 0, centre > 0 && centre < size};
    if (sampling == OPENCV) {
        float left = (float)(centre - 0.5);
        own.first = (int)floorf(left);
        own.count = (int)rintf((left - own.first) * 2048);  // the second pixel's share
        return own;
    }
    own.first = (int)fmax(centre - reach + 0.5, 0.0);
    own.count = (int)fmin(centre + reach + 0.5, size) - own.first;
    own.start = (float)((own.first + 0.5 - centre) / spread);
    for (int n = 0; n < own.count; n++) own.total += filter(sampling, own.start + n * own.step);
    return own;
}

__device__ float level(float value) { return fminf(fmaxf(floorf(value + 0.5f), 0), 255); }

__device__ long long within(int place, double size) { return place < 0 ? 0 : place < size ? place : (int)size - 1; }

extern "C" __global__ void resize(const Source* sources, const Value* levels, Value* batch, int width, int height,
                                  int sampling, int pad, int is_bgr, int is_planar) {
    int place = blockIdx.x * blockDim.x + threadIdx.x;
    Source source = sources[blockIdx.y];
    if (place >= width * height || !source.address) return;
    const unsigned char* pixels = (const unsigned char*)(long long)source.address;
    long long x_step = (long long)source.x_step, y_step = (long long)source.y_step;
    Taps x = taps(sampling, place % width, source.width, source.x_gain, source.x_offset);
    Taps y = taps(sampling, place / width, source.height, source.y_gain, source.y_offset);
    int colour[3] = {pad, pad, pad};
    if (x.is_inside && y.is_inside && sampling == OPENCV) {
        long long left = within(x.first, source.width) * x_step, right = within(x.first + 1, source.width) * x_step;
        for (int c = 0; c < 3; c++) {
            int sum = 2;
            for (int n = 0; n < 2; n++) {
                const unsigned char* row = pixels + within(y.first + n, source.height) * y_step + c;
                int across = row[left] * (2048 - x.count) + row[right] * x.count;
                sum += ((n ? y.count : 2048 - y.count) * (across >> 4)) >> 16;
            }
            colour[c] = sum >> 2;
        }
    } else if (x.is_inside && y.is_inside) {
        float down[3] = {0, 0, 0};
        for (int row = 0; row < y.count; row++) {
            float across[3] = {0, 0, 0}, share = filter(sampling, y.start + row * y.step);
            const unsigned char* pixel = pixels + (y.first + row) * y_step + x.first * x_step;
            for (int column = 0; column < x.count; column++, pixel += x_step) {
                float weight = filter(sampling, x.start + column * x.step);
                for (int c = 0; c < 3; c++) across[c] += weight * pixel[c];
            }
            for (int c = 0; c < 3; c++) down[c] += share * level(across[c] / x.total);  // Pillow rounds between passes
        }
        for (int c = 0; c < 3; c++) colour[c] = (int)level(down[c] / y.total);
    }
    Value* image = batch + (long long)blockIdx.y * width * height * 3;
    for (int c = 0; c < 3; c++)
        image[is_planar ? c * width * height + place : place * 3 + c] = levels[c * 256 + colour[is_bgr ? 2 - c : c]];
}

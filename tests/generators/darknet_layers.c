/* Fills a cfg's layers with seeded weights, saves them, and records a forward pass. See darknet_layers.py.

   darknet_layers CFG WEIGHTS RECORD

   RECORD gets the input and then each output, as float32; their shapes are printed on lines that start 'shape'. */

#include <math.h>
#include "darknet.h"
#include "parser.h"
#include "region_layer.h"
#include "yolo_layer.h"

static void fill(float *values, int count, float low, float high) {
    for (int i = 0; values && i < count; i++) values[i] = low + (high - low) * rand() / RAND_MAX;
}

static void seed_layer(layer l) {
    if (l.type != CONVOLUTIONAL && l.type != CONNECTED && l.type != BATCHNORM) return;
    int outputs = l.type == CONNECTED ? l.outputs : l.out_c;
    int weights = l.type == CONNECTED ? l.outputs * l.inputs : l.nweights;
    float bound = weights ? sqrtf(3.f * outputs / weights) : 0;
    fill(l.weights, weights, -bound, bound);
    fill(l.biases, outputs, -.3, .3);
    fill(l.scales, outputs, .7, 1.4);
    fill(l.rolling_mean, outputs, -.2, .2);
    fill(l.rolling_variance, outputs, .6, 1.4);
}

static void write_boxes(network net, layer l, FILE *record) {
    int count = l.w * l.h * l.n;
    detection *found = calloc(count, sizeof *found);
    box *boxes = calloc(count, sizeof *boxes);
    float **scores = calloc(count, sizeof *scores);
    for (int i = 0; i < count; i++) found[i].prob = scores[i] = calloc(l.classes, sizeof(float));
    if (l.type == YOLO) get_yolo_detections(l, net.w, net.h, net.w, net.h, -1, 0, 1, found, 0);
    else get_region_boxes(l, 1, 1, -1, scores, boxes, 0, 0);
    for (int i = 0; i < count; i++) {
        fwrite(l.type == YOLO ? &found[i].bbox : &boxes[i], sizeof(box), 1, record);
        fwrite(l.type == YOLO ? &found[i].objectness : &l.output[i * (5 + l.classes) + 4], sizeof(float), 1, record);
        fwrite(scores[i], sizeof(float), l.classes, record);
    }
    printf("\nshape 1 %d %d\n", count, 5 + l.classes);
}

int main(int argc, char **argv) {
    network net = parse_network_cfg_custom(argv[1], 1, 1);
    srand(0);
    for (int i = 0; i < net.n; i++) seed_layer(net.layers[i]);
    save_weights(net, argv[2]);
    load_weights(&net, argv[2]);

    FILE *record = fopen(argv[3], "wb");
    float *input = calloc(net.inputs, sizeof(float));
    fill(input, net.inputs, 0, 1);
    fwrite(input, sizeof(float), net.inputs, record);
    printf("\nshape 1 %d %d %d\n", net.c, net.h, net.w);

    float *output = network_predict(net, input);
    int heads = 0;
    for (int i = 0; i < net.n; i++) {
        if (net.layers[i].type != YOLO && net.layers[i].type != REGION) continue;
        write_boxes(net, net.layers[i], record);
        heads++;
    }
    if (!heads) {
        layer last = net.layers[net.n - 1 - (net.layers[net.n - 1].type == COST)];
        fwrite(output, sizeof(float), last.outputs, record);
        if (last.type == SOFTMAX || last.type == CONNECTED) printf("\nshape 1 %d\n", last.outputs);
        else printf("\nshape 1 %d %d %d\n", last.out_c, last.out_h, last.out_w);
    }
    return fclose(record);
}

/* A stand-in for a vendor's delegate, which writes a line to the file `log` for each graph that it is offered.
   It takes the last `takes` operators, and answers with zeros in their place. The structures are LiteRT's C interface,
   as far as they are used here. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { int size, data[]; } Integers;
typedef struct { long type; void *data; long unused[3]; size_t bytes; long rest[8]; } Tensor;
typedef struct { Integers *inputs, *outputs; } Node;
struct Context;
struct Delegate;
typedef struct { void *init, *free, *prepare; int (*invoke)(struct Context *, Node *); void *unused[12]; } Registration;

typedef struct Context {
    size_t tensor_count;
    int (*execution_plan)(struct Context *, Integers **);
    Tensor *tensors;
    void *unused[5];
    int (*replace_nodes)(struct Context *, Registration, Integers *, struct Delegate *);
} Context;

typedef struct { char *log; int takes; } Options;
typedef struct Delegate {
    Options *options;
    int (*prepare)(Context *, struct Delegate *);
    void *unused[3];
    long allows_dynamic_tensors, rest[4];
} Delegate;

static int invoke(Context *context, Node *node) {
    for (int place = 0; place < node->outputs->size; place++) {
        Tensor *output = &context->tensors[node->outputs->data[place]];
        memset(output->data, 0, output->bytes);
    }
    return 0;
}

static int prepare(Context *context, Delegate *self) {
    FILE *file = fopen(self->options->log, "a");
    fputs("prepared\n", file);
    fclose(file);
    puts("a delegate's own chatter");
    fflush(stdout);
    Integers *plan;
    context->execution_plan(context, &plan);
    Integers *taken = malloc(sizeof(Integers) + plan->size * sizeof(int));
    taken->size = self->options->takes;
    memcpy(taken->data, plan->data + plan->size - taken->size, taken->size * sizeof(int));
    int status = context->replace_nodes(context, (Registration){.invoke = invoke}, taken, self);
    free(taken);
    return status;
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void (*report)(const char *)) {
    if (count != 2 || strcmp(keys[0], "log")) {
        report("the option log is required");
        return NULL;
    }
    Delegate *self = calloc(1, sizeof *self);
    self->options = malloc(sizeof(Options));
    *self->options = (Options){strdup(values[0]), atoi(values[1])};
    self->prepare = prepare;
    self->allows_dynamic_tensors = 1;
    return self;
}

void tflite_plugin_destroy_delegate(Delegate *self) {
    if (self) free(self->options->log), free(self->options);
    free(self);
}

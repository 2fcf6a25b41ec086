/* The engine's whole interface, and its cffi declaration.
 *
 * The caller parses files, checks shapes, plans memory and owns every State. The engine parses
 * nothing, prints nothing and never exits. Calls on one engine must not overlap, except those
 * marked "any thread". */
#ifndef K3_H
#define K3_H

#include <stdbool.h>
#include <stdint.h>

/* ---- The model: tables that must outlive the engine ---- */

typedef enum { K3_BF16, K3_F16, K3_F32, K3_MXFP4, K3_FP8, K3_PACKED } k3_format;

/* K3_FP8 is E4M3, with a scale for each square block of so many rows and columns. */
enum { K3_FP8_BLOCK = 128 };

typedef struct {
    int64_t start, end;
} k3_range;

/* What the filesystem says of a file. Any write changes it, and no program can set it back. */
typedef struct {
    uint64_t inode;
    int64_t size, modified_ns, changed_ns;
} k3_stamp;

/* One of the model's files, or a copy of some of it at the same offsets. A drive has at most one
 * file for each original. */
typedef struct {
    const char *path;
    int drive;
    int original;           /* its own index, unless it is a copy */
    k3_stamp stamp;         /* nothing is used that is read once the file has another */
    k3_range zeros;         /* elsewhere, a tile or tensor of zeros is an unfinished download */
    const k3_range *ranges; /* that a copy holds, in order */
    int range_count;
} k3_file;

enum { K3_MAX_DRIVES = 64 };

typedef struct {
    int64_t file; /* an original among k3_model.files */
    int64_t offset, bytes;
} k3_span;

/* A matrix of the trunk or the head, cut into consecutive tiles of `tile_rows` rows (the last
 * may have fewer). A matrix that the model does not have has no rows. */
typedef struct {
    k3_format format;
    int rows, cols;
    int first_tile, tile_rows;
    const float *bias;   /* NULL, or what is added to each row's product */
    const float *scales; /* of K3_FP8's blocks */
} k3_matrix;

/* A matrix that is read a row at a time, and never kept. */
typedef struct {
    k3_span span;
    k3_format format;
    int rows, cols;
} k3_table;

/* The matrices in these structs are in order of use, as their tiles must be. */
typedef struct {
    k3_matrix q_proj, k_proj, v_proj; /* or q_proj has the rows of all three */
    k3_matrix f_a_proj;
    k3_matrix f_proj; /* a row for each channel, or for each head, as dt_bias has a value */
    k3_matrix b_proj, g_a_proj, g_proj, o_proj;
    const float *q_conv1d, *k_conv1d, *v_conv1d; /* [head][tap][head_dim] */
    const float *A_log, *dt_bias, *o_norm;
} k3_kda;

typedef struct {
    k3_matrix wq_b, wk, weights_proj;
    const float *k_norm, *k_bias;
} k3_indexer;

typedef struct {
    k3_matrix q_a_proj, q_proj, kv_a_proj;
    k3_matrix g_proj; /* a row for each output, or for each head */
    k3_indexer indexer;
    k3_matrix kv_b_proj; /* always one tile */
    k3_matrix o_proj;
    const float *q_a_norm, *kv_a_norm;
} k3_mla;

typedef struct {
    k3_matrix q_proj, k_proj, v_proj, o_proj;
    const float *q_norm, *k_norm; /* of each head; NULL without them */
    const float *sinks;           /* NULL, or for each head: a score that brings no value */
    int window;                   /* the positions that one sees, with its own; 0 for all */
} k3_gqa;

typedef struct {
    k3_matrix gate_proj, up_proj, down_proj;
    float limit; /* on both factors of the activation; 0 for none */
} k3_mlp;

/* An expert's spans start at these indices, three of each: gate, up, down. The scales are empty if
 * its format has none, and the biases are left out if it has none. */
enum { K3_EXPERT_VALUES = 0, K3_EXPERT_SCALES = 3, K3_EXPERT_BIASES = 6, K3_MAX_EXPERT_SPANS = 9 };

typedef struct {
    k3_matrix router;      /* one row an expert */
    k3_matrix shared_gate; /* one row, whose sigmoid weighs the shared experts */
    k3_mlp shared;
    k3_matrix down_proj, up_proj;
    const float *bias; /* NULL, or what is added to the scores to choose, but not to weigh */
    const float *norm;

    const k3_span *experts; /* [expert][expert_spans] */
    int expert_spans;
    k3_format format;
    k3_format vector_format; /* of the experts' biases, and their K3_FP8 scales */
    float limit;             /* the experts', as in k3_mlp */
} k3_moe;

/* What comes before attention, feed-forward and the head: a residual mix, then a norm. */
typedef struct {
    const float *res_norm, *res_proj; /* NULL without attention residuals */
    const float *norm;
} k3_pre_norm;

/* A layer has one of `kda`, `mla` and `gqa`, and one of `mlp` and `moe`. */
typedef struct {
    k3_pre_norm attention, feed_forward;
    k3_kda kda;
    k3_mla mla;
    k3_gqa gqa;
    k3_mlp mlp;
    k3_moe moe;
    int first_tile;
} k3_layer;

typedef enum { K3_SILU, K3_SITU, K3_CLAMPED_SWIGLU } k3_activation;

typedef struct {
    int layers, hidden, vocabulary;
    int block_size; /* layers in a block of attention residuals; 0 without them */
    float eps;
    float embedding_scale, residual_scale, logit_divisor;
    k3_activation activation;
    float situ_beta, situ_linear_beta;

    int kda_heads, kda_dim, conv_taps;
    int kda_key_heads; /* each serves consecutive heads with its query and key */
    bool silu_output;  /* the output's gate is silu, or else a sigmoid */
    bool bounded_gate;
    float gate_lower_bound;

    int mla_heads, nope_dim, rope_dim, value_dim, kv_rank;
    int index_heads, index_dim, index_picks; /* 0 without an indexer */

    int gqa_heads, kv_heads, gqa_dim;
    float score_scale;
    bool gated;      /* in q_proj, each head's query is followed by a gate on its output */
    bool sees_ahead; /* a position attends to all of its run, later positions too */

    /* RoPE's turns per position, or NULL.
     * GQA pairs values i and i + rope_pairs, and MLA 2i and 2i + 1. */
    const double *rope_rates;
    int rope_pairs;
    double rope_scale; /* of both values */

    int chosen, expert_inputs, expert_width;
    int expert_groups, kept_groups;
    bool softmax_router; /* weighs by a softmax of the chosen scores, or else by their sigmoids */
    bool renormalise;    /* the sigmoids */
    bool interleaved;    /* an expert's gate and up spans adjoin, and their rows alternate */
    float routed_scale;
} k3_shape;

/* For speculative decoding: drafts a block of tokens from the model's hidden states. It uses the
 * model's embedding and head. Its tiles follow the head's, and have no CRCs. */
typedef struct {
    k3_shape shape;
    int block;
    const int *target_layers; /* the model's layers whose outputs it reads */
    int target_layer_count;
    k3_matrix fc;
    const float *hidden_norm;
    const k3_layer *layers; /* each with `gqa` and `mlp` */
    k3_pre_norm output;
    k3_table markov_w1;
    k3_matrix markov_w2; /* always one tile */
    const float *confidence, *confidence_bias;
} k3_draft_model;

typedef struct {
    k3_shape shape;
    const k3_layer *layers;
    k3_pre_norm output;
    k3_matrix head;
    k3_table embedding;
    bool tied;                         /* the head is the embedding */
    const k3_draft_model *draft_model; /* or NULL */
    const k3_span *tiles;
    const bool *packed;   /* for each tile: whether it holds its BF16 rows as K3_PACKED */
    const uint32_t *crcs; /* NULL, or for each tile: its CRC-32, checked when it is first used */
    int tile_count;
    const k3_file *files;
    int file_count, drive_count;
    int64_t expert_slot_bytes; /* room for any expert, with each of its reads widened */
} k3_model;

/* ---- The engine ---- */

typedef struct k3_engine k3_engine;

typedef enum {
    K3_OK,
    K3_STOPPED,
    K3_PAUSED,
    K3_NO_MEMORY,
    K3_READ_FAILED,
    K3_FILE_CHANGED,
    K3_ONLY_ZEROS,
    K3_WRONG_CRC,
    K3_NAN_SCALE,
    K3_NOT_FINITE
} k3_status;

typedef struct {
    k3_status status;
    int64_t file, offset; /* where a read failed, or found damage */
    char message[128];
} k3_result;

/* The instruction sets that this processor runs, fastest first; NULL past the last. */
const char *k3_kernels(int index);

k3_result k3_open(const k3_model *model, int kernels, int threads, k3_engine **engine);
void k3_close(k3_engine *engine);

/* ---- Memory ---- */

/* A read starts and ends on a multiple of this, and takes that much more memory. */
enum { K3_READ_ALIGNMENT = 4096 };

typedef struct {
    const int *pinned_tiles; /* leading tiles to pin: in each layer, the head and the draft model */
    int64_t ring_bytes;      /* at least the largest streamed tile */
    int cached_experts;      /* of all layers together */
    int experts_in_flight;
} k3_plan;

/* Frees what the plan drops. What it adds is filled when first needed. */
k3_result k3_set_plan(k3_engine *engine, const k3_plan *plan);

/* Reads about so many bytes of what the plan pins, or else of the most used experts that its cache
 * has room for. False once there is no more, or if a read fails, which is left for a sweep to find.
 */
bool k3_preload(k3_engine *engine, int64_t bytes);

/* For each expert, layer by layer: the share of the last several hundred tokens that chose it. The
 * caller may change it between calls. It bears only on what is cached. */
float *k3_expert_usage(k3_engine *engine);

/* The scratch memory of a sweep whose runs all end within `context` positions. */
int64_t k3_workspace_bytes(const k3_model *model, int threads, int runs, int positions,
                           int context);

/* ---- Sweeps: a sweep is one forward pass over a batch of positions ---- */

/* Where each KDA layer leaves a copy of its state, once it has taken `count` of a run's ids. */
typedef struct {
    int count;
    float *const *memory;
} k3_snapshot;

/* Consecutive positions of one State.
 *
 * A sweep goes in steps: the embedding, each layer's attention and feed-forward, the head. A step
 * changes nothing here until it is whole, so a run can be resumed however its sweep ended. */
typedef struct {
    const int32_t *ids;
    const float *const *features; /* NULL, or for each id: NULL, or what replaces its embedding */
    int count;
    int position;         /* of ids[0] */
    int step;             /* the next one: 0 at first, and 2 * layers + 2 when finished */
    int logit_rows;       /* how many of the last positions want logits */
    int drafts;           /* how many of the last positions are drafts, for k3_accept */
    float *journal;       /* [layer][draft][kda_heads][4 * kda_dim + 1] */
    float *residuals;     /* [count][blocks + 1][hidden], with the running sum last */
    float *routes;        /* [count][layers][chosen]: an expert's id, and its weight */
    float *const *memory; /* for each layer: its KDA state, or its cache */
    const k3_snapshot *snapshots;
    int snapshot_count;
    float *hidden_states; /* NULL, or [count][target_layer_count][hidden], for a draft model */
} k3_run;

/* Writes the wanted rows of logits one after another. The workspace is 64-byte aligned.
 * The calling thread computes too, and is left as one that other threads may preempt. */
k3_result k3_sweep(k3_engine *engine, k3_run *runs, int run_count, void *workspace, float *logits);

/* A finished run's drafts do not change its KDA state. This replays the first `accepted` of
 * them into it from the journal, which that uses up. No weight is read. */
void k3_accept(k3_engine *engine, const k3_run *run, int accepted);

/* For each row of each block. */
typedef struct {
    float *logits;
    int32_t *ids;
    float *confidences; /* the chance that the draft is accepted, if all before it are */
} k3_drafts;

/* A pass of the draft model. Here a run's `memory` is the draft model's caches, and its step is 0.
 *
 * First the `hidden_states` of `count` contexts go into their caches. Then, unless `blocks` is
 * NULL, each block's ids (the token that the model has chosen but not taken, then masks) become as
 * many drafts. A pass that is stopped or fails has written only rows that mean nothing yet. */
k3_result k3_draft(k3_engine *engine, k3_run *contexts, k3_run *blocks, int count, void *workspace,
                   const k3_drafts *drafts);

/* Whether sweeps read ahead for a draft pass between them. A wrong hint costs a ring. */
void k3_expect_drafts(k3_engine *engine, bool expected);

/* The scratch memory of a pass whose contexts have `positions` in all. */
int64_t k3_draft_workspace_bytes(const k3_model *model, int threads, int runs, int positions,
                                 int context);

/* Any thread. While set, a sweep ends at its next tile (stop) or its next step (pause). */
void k3_stop(k3_engine *engine, bool set);
void k3_pause(k3_engine *engine, bool set);

/* Any thread. Leaves a core to others for so long, unless the engine has only one thread. */
void k3_spare_core(k3_engine *engine, double seconds);

/* Totals since the engine opened, and how far the running sweep is. */
typedef struct {
    int64_t trunk_bytes, expert_bytes; /* read from disk */
    int64_t disk_wait_ns;              /* in which compute stood still for a read */
    int64_t reading_ns;                /* in which some read was running */
    int64_t expert_hits, expert_misses;
    int64_t prefetches, prefetch_hits; /* of experts that were not cached */
    int64_t cached_experts;            /* now, not a total */
    int64_t buffered_files;            /* those whose filesystem refused direct I/O */
    int64_t barriers;                  /* jobs at whose end the threads waited for each other */
    int64_t step, tile;
} k3_counters;

typedef struct {
    int64_t bytes, reading_ns;
    bool lost; /* a copy on it failed or changed, and is read no more */
} k3_drive_counters;

/* Any thread. Reads the engine's counters, or one drive's. */
k3_counters k3_count(const k3_engine *engine);
k3_drive_counters k3_count_drive(const k3_engine *engine, int drive);

/* Any thread. How many tiles from `first` on, up to `end`, are pinned and have been read. */
int k3_count_filled(const k3_engine *engine, int first, int end);

/* ---- Images ---- */

typedef struct {
    const float *attention_norm, *feed_forward_norm;
    k3_matrix qkv_proj, o_proj, up_proj, down_proj;
} k3_vision_layer;

/* A vision encoder and its projector. It runs on an engine of its own, opened on a model that has
 * the vision encoder's files and tiles, and one empty layer. */
typedef struct {
    int layer_count, hidden, heads, head_dim;
    float eps, projector_eps;
    const double *rope_rates; /* turns per patch: each for a pair across, then a pair down */

    int patch;                   /* pixels on a side */
    const float *levels;         /* [channel][256]: what each value of a pixel stands for */
    const float *patch_proj;     /* [hidden][patch_values] */
    int patch_values;            /* channel by channel and row by row, then any zeros */
    const float *position_table; /* [position_rows][position_cols][hidden] */
    int position_rows, position_cols;

    const k3_vision_layer *layers;
    const float *norm, *features_norm;
    k3_matrix joined_proj, features_proj;
} k3_vision_encoder;

/* Its steps are the embedding, each layer's attention and feed-forward, and the projector. As with
 * a run, it can be resumed however its pass ended. */
typedef struct {
    const uint8_t *pixels; /* rows of RGB; only step 0 reads them */
    int rows, cols;        /* of patches, both even */
    int step;              /* the next one: 0 at first, and 2 * layers + 2 when finished */
    float *sums;           /* [patch][hidden] */
    float *features;       /* a row for each 2 x 2 patches */
} k3_image;

k3_result k3_encode(k3_engine *engine, const k3_vision_encoder *encoder, k3_image *image,
                    void *workspace);
int64_t k3_encode_workspace_bytes(const k3_vision_encoder *encoder, int threads, int rows,
                                  int cols);

/* ---- Without an engine ---- */

/* Packs `count` BF16 weights, a multiple of 32, into fewer bytes than they had, and returns how
 * many; or 0 if they do not fit. `packed` has room for the weights as they were. */
int64_t k3_pack(const uint8_t *weights, int64_t count, uint8_t *packed);

/* Reverses k3_pack. False if `bytes` is too few for `count` weights. */
bool k3_unpack(const uint8_t *packed, int64_t bytes, int64_t count, uint8_t *weights);

/* The most that these threads can do in a second: bytes read from a buffer of the given size, and
 * floating-point operations. 0 if there is no memory for the trial. */
double k3_memory_speed(int kernels, int threads, int64_t bytes, double seconds);
double k3_arithmetic_speed(int kernels, int threads, double seconds);

/* Softmax in place, with the engine's own exp, so that a draw is the same on every machine. */
void k3_softmax(float *values, int count);

#endif

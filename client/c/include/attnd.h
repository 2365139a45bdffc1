/* libattnd: the C client of attnd, attention as a service.
 *
 * Routes     A stateless call (attnd_forward, attnd_forward_paged, attnd_backward) whose client is
 *            NULL runs in this process, on its tensors in place, and needs no daemon. It has the
 *            same checks and gives the same bits. On the CPU it is done when the function returns,
 *            even with `async`. The layers of a step on a mapped cache run likewise. Any
 *            other request goes to its client's daemon.
 *
 * Errors     Functions return ATTND_OK or a code. attnd_last_error() then has the cause. A request
 *            that is refused changes nothing, and the client stays usable.
 *
 * Blocking   Each request takes `attnd_call **async` last. Pass NULL to block until it is done.
 * or not     Otherwise it returns at once with a call to attnd_wait on and attnd_call_free. Until
 *            then, keep its results (output tensors, structs, lengths) valid and unread. A client's
 *            requests take effect in the order they were made, so a whole step can be sent before
 *            the first wait. There is no background thread: replies are read, and a large request
 *            finishes being sent, while some thread waits.
 *
 * Tensors    They may lie anywhere and have any strides. Over a Unix socket the daemon works
 *            directly on memory from attnd_alloc; leave such an input alone until its call is done.
 *            Any other input is copied before the function returns, and any other output is filled
 *            in when the call completes. An output may overlap inputs, and is then filled in
 *            likewise. It must not overlap another output.
 *
 * GPUs       After attnd_use_device or attnd_alloc_device, tensors may lie in that GPU's memory
 *            too, beside others on the host. The daemon works directly on memory from
 *            attnd_alloc_device; any other takes one copy within the device. Such a call waits,
 *            even with `async`, for the work that is queued on its attnd_attention.stream. Once it
 *            is done, its outputs are ready for that stream. A CUDA graph cannot capture it.
 *
 *            With a NULL client the kernels are instead enqueued on that stream, and the function
 *            returns without waiting. A CUDA graph can capture that. Its NaN report comes late: see
 *            attnd_report. If any tensor is on the host, the call waits and cannot be captured.
 *
 * Threads    Any number may share a client. A call belongs to one thread at a time.
 *
 * Fork       A child drops the connections it inherits: their requests fail with ATTND_UNAVAILABLE.
 *            It cannot use a GPU if its parent had. Each process has its own contents of the
 *            blocks from attnd_alloc. If those hold over 32 MiB, the parent's may become ordinary
 *            memory, which calls copy. attnd_is_shared tells which a block is.
 *
 * Signals    The library installs no signal handler, and raises no SIGPIPE.
 *
 * Structs    A struct with a `size` may grow at the end. Start from its _INIT, which sets the size.
 *            A program keeps working, rebuilt or not, with a later library. A struct from a header
 *            newer than the library is refused. So is a field that is set without its companion:
 *            scale without has_scale, cu_seqlens without offsets, parents without parent_count.
 */
#ifndef ATTND_H
#define ATTND_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ATTND_API __attribute__((visibility("default")))

/* The library's version, such as "1.2.3". */
ATTND_API const char *attnd_version(void);

/* ---- Errors ---- */

typedef enum {
    ATTND_PENDING = -1, /* only from attnd_wait: not done yet */
    ATTND_OK = 0,
    ATTND_INVALID_ARGUMENT = 1,
    ATTND_UNSUPPORTED = 2, /* valid, but this daemon cannot do it */
    ATTND_OUT_OF_PAGES = 3,
    ATTND_SEQUENCE_LOST = 4, /* no such sequence, or another client has taken it over */
    ATTND_PERMISSION_DENIED = 5,
    ATTND_DEADLINE_EXCEEDED = 6,
    ATTND_CANCELLED = 7,
    ATTND_UNAVAILABLE = 8,        /* no daemon or connection, or its GPU failed the request */
    ATTND_RESOURCE_EXHAUSTED = 9, /* out of memory, or past a limit */
    ATTND_PROTOCOL = 10           /* a malformed frame, or no common version */
} attnd_code;

typedef struct {
    attnd_code code;
    const char *message;
    int64_t pages_needed, pages_free; /* with ATTND_OUT_OF_PAGES */
    /* With ATTND_OUT_OF_PAGES: the step would fit if other sequences were closed. With
     * ATTND_UNAVAILABLE: the request had no effect or is idempotent, so it can be made again once a
     * daemon is there. */
    bool retryable;
} attnd_error;

/* The calling thread's latest failure, valid until its next. */
ATTND_API const attnd_error *attnd_last_error(void);

/* ---- Asynchronous calls ---- */

typedef struct attnd_call attnd_call;

/* The call's result, or ATTND_PENDING if `timeout_ms` passes first. 0 polls; -1 has no limit.
 * Work that has succeeded in this process leaves a NULL call, whose result is ATTND_OK. */
ATTND_API attnd_code attnd_wait(attnd_call *call, int timeout_ms);

/* Accepts NULL. Freeing a call that is not done abandons it: attention is cancelled, a sequence or
 * step that it creates is ended, a sequence that it resumes is detached, and any other request
 * takes effect unobserved. Its results are not written, except that the daemon may still write to
 * an output in attnd_alloc memory. Such memory can be freed at once all the same. A call that
 * passes its deadline is abandoned likewise.
 * This never waits for a reply, but may wait up to a second for room to send a close or an
 * abort. */
ATTND_API void attnd_call_free(attnd_call *call);

/* ---- Clients ---- */

typedef struct attnd_client attnd_client;

typedef struct {
    size_t size;
    /* Seconds for each request. 0 is no limit, except 10 for connecting. It holds even if the
     * daemon is frozen, but is then reported 0.25 s late. */
    double timeout;
    /* Names the tenant. NULL: $ATTND_TOKEN, else what the file $ATTND_TOKEN_FILE holds.
     * "": none. */
    const char *token;
    /* A PEM file of the certificate authorities to trust for a "tls:" daemon. NULL: $ATTND_TLS_CA,
     * else the system's. "": the system's. With a "tcp:" address, a file from either source is
     * refused. */
    const char *tls_ca;
    /* Lets a token go to a "tcp:" address beyond loopback, as ATTND_TRUSTED_NETWORK=1 does. */
    bool trusted_network;
} attnd_options;

#define ATTND_OPTIONS_INIT                          \
    {                                               \
        sizeof(attnd_options), 0, NULL, NULL, false \
    }

/* `address` is "unix:PATH", "tcp:HOST:PORT" or "tls:HOST:PORT". NULL means where `attnd serve`
 * listens by default, which is $ATTND_ADDRESS if that is set. `options` may be NULL, and its
 * strings are copied. If the function fails, *client is NULL. With `async` only the
 * handshake is left to wait for; close the client if that fails. A wrong token, and a certificate
 * that is not trusted or not for HOST, give ATTND_PERMISSION_DENIED. At an abstract socket
 * ("unix:@NAME"), or a default address that $ATTND_ADDRESS did not choose, the daemon must be this
 * user's or root's: else ATTND_PERMISSION_DENIED, with nothing sent. */
ATTND_API attnd_code attnd_connect(const char *address, const attnd_options *options,
                                   attnd_client **client, attnd_call **async);

/* Ends the connection: its steps are aborted, its named sequences detached and its others closed.
 * Its calls, pending and later, fail with ATTND_UNAVAILABLE. Safe while other threads use it. */
ATTND_API void attnd_disconnect(attnd_client *client);

/* Disconnects and frees the client. Free its calls first. Accepts NULL. */
ATTND_API void attnd_close(attnd_client *client);

/* False once the client has seen the connection fail. If the daemon has hung up, the next request
 * first tries to reconnect, and waits for that even with `async`. Memory and caches stay usable
 * then, but requests for the old sequences and steps give ATTND_SEQUENCE_LOST. No request is ever
 * sent twice. */
ATTND_API bool attnd_is_connected(attnd_client *client);

/* How tensors travel: "shared-memory", "inline", or once a GPU is in use "device-memory". */
ATTND_API const char *attnd_transport(const attnd_client *client);

/* What `attnd status --json` prints. Release *json with free(). */
ATTND_API attnd_code attnd_status_json(attnd_client *client, char **json, attnd_call **async);

/* ---- Tensors ---- */

/* Uninitialised memory, aligned to 64 bytes, that this client's requests need not copy. It stays
 * valid after attnd_close, and in a forked child. NULL on failure, as for more than the host or
 * the cgroup could ever hold. */
ATTND_API void *attnd_alloc(attnd_client *client, size_t bytes);
ATTND_API void attnd_free(void *memory);

/* Loads the CUDA driver, and lets requests take any memory of the GPU with this ordinal.
 * ATTND_UNSUPPORTED says why not, if the daemon does not serve that GPU over a Unix socket.
 * With a NULL client it lets this process's own calls take such memory. It checks the GPU's kernels
 * in a child process unless they have passed before, which can take seconds, and loads them. */
ATTND_API attnd_code attnd_use_device(attnd_client *client, int device);

/* attnd_use_device, then attnd_alloc on that GPU, aligned to 256 bytes. `stream` is a cudaStream_t
 * of the device's primary context, or NULL for its default one. As with cudaMallocAsync, the memory
 * is ready for that stream, and can be freed while work there still uses it. Another stream must
 * wait for that one before it uses the memory, and be waited for before attnd_free. */
ATTND_API void *attnd_alloc_device(attnd_client *client, int device, void *stream, size_t bytes);

/* Releases the memory that the client keeps for reuse, and has the daemon unmap it. With a NULL
 * client it releases the threads and workspace that this process's own kernels keep. */
ATTND_API attnd_code attnd_trim(attnd_client *client, attnd_call **async);

/* Whether `memory` lies in a block, of either allocator, that this client's daemon maps. */
ATTND_API bool attnd_is_shared(attnd_client *client, const void *memory);

typedef enum {
    ATTND_FLOAT32 = 1,
    ATTND_FLOAT16 = 2,
    ATTND_BFLOAT16 = 3,
    ATTND_BOOL = 4,       /* one byte; for masks */
    ATTND_FLOAT8_E4M3 = 5 /* float8_e4m3fn; for k and v in the caller's pages */
} attnd_dtype;

/* A strided view of memory. A zeroed struct is an absent tensor. */
typedef struct {
    void *data;
    attnd_dtype dtype;
    int32_t rank;
    int64_t shape[4];
    int64_t strides[4]; /* in elements */
} attnd_tensor;

/* A contiguous [tokens, heads, dim] tensor. */
static inline attnd_tensor attnd_packed(void *data, attnd_dtype dtype, int64_t tokens,
                                        int64_t heads, int64_t dim)
{
    attnd_tensor tensor = {data, dtype, 3, {tokens, heads, dim, 0}, {heads * dim, dim, 1, 0}};
    return tensor;
}

/* attnd_alloc_device for a framework: a contiguous DLManagedTensor, whose deleter frees it. */
ATTND_API void *attnd_alloc_dlpack(attnd_client *client, int device, void *stream,
                                   attnd_dtype dtype, int rank, const int64_t *shape);

/* ---- Attention ---- */

/* The NaN report: a call's first output or gradient that is not finite, and why. The call still
 * succeeds.
 *
 * A call that is only enqueued on a GPU cannot know yet. If it has a `report`, the GPU searches
 * after its kernels, and after each replay of them. The findings go to a later call on that GPU
 * that has a `report`, or to attnd_synchronize. Until then, later NaNs in the same direction,
 * forward or backward, are not reported. If that search reaches its limit, `culprit` is "unknown",
 * `tensor` may be "gradients", and what it has not located is -1. See attnd_runtime.wait. */
typedef struct {
    size_t size;
    bool found;
    bool overflow; /* `culprit` overflowed; else it is an input that was not finite already */
    bool late;     /* it is about an earlier call */
    int64_t sequence, head, row;
    char tensor[16], culprit[16];
    char message[400];
} attnd_report;

#define ATTND_REPORT_INIT                                              \
    {                                                                  \
        sizeof(attnd_report), false, false, false, 0, 0, 0, "", "", "" \
    }

/* What a framework lends to kernels that run in its process. The daemon uses none of it. */
typedef struct {
    size_t size;
    int threads; /* the most to use, the calling one included; 0 for the CPUs that the process has
                  */
    /* Calls work(context) on the calling thread and on any number of others at once, as an OpenMP
     * parallel region does, and returns when all have. If it is NULL, libattnd starts threads. */
    void (*parallel)(void (*work)(void *context), void *context);
    /* NULL, or polled on the calling thread every 50 ms of a long call. If it returns true, the
     * call ends with ATTND_CANCELLED, and its outputs are undefined. */
    bool (*interrupted)(void);
    /* Both NULL, or an allocator of workspace on a GPU that is stream-ordered, as cudaMallocAsync
     * is: a call releases its memory once it has enqueued the work that uses it. `allocate` returns
     * a multiple of 256, or NULL. Both run on the calling thread, in the GPU's primary context,
     * also during a capture. The default is a memory pool that keeps up to 256 MiB for reuse. */
    void *(*allocate)(size_t bytes, int device, void *stream);
    void (*release)(void *memory, int device, void *stream);
    /* Makes a call on a GPU wait for its kernels, and give its own NaN report with the cause. */
    bool wait;
    /* With `has_device`, all of the call's tensors are on this GPU. It saves asking the driver
     * about each, and needs no attnd_use_device. */
    bool has_device;
    int device;
} attnd_runtime;

#define ATTND_RUNTIME_INIT                                                \
    {                                                                     \
        sizeof(attnd_runtime), 0, NULL, NULL, NULL, NULL, false, false, 0 \
    }

/* One attention call. A score is scale * q.k, then softcapped, less ALiBi's term, plus the bias. */
typedef struct {
    size_t size;
    /* [tokens, heads, dim], or for a dense batch [batch, tokens, heads, dim]. k and v may have
     * fewer heads than q, by a whole factor. v and out may have another dim than q and k. */
    attnd_tensor q, k, v, out;

    /* The other tensors are optional. */
    /* Each row's log-sum-exp: float32, shaped like `out` without its last axis. */
    attnd_tensor lse;
    /* What attnd_backward needs: float32, shaped like `out` with ATTND_SAVED_EXTRA more dims. */
    attnd_tensor saved;
    /* [batch, heads, queries, keys], where any size may be 1. With a packed q, the last two axes
     * count from the start of each sequence. A mask of false, or a bias of -inf, hides the key. */
    attnd_tensor mask, bias;
    attnd_tensor alibi_slopes; /* float32 [batch or 1, heads or 1]; the term is slope * |p - key| */
    attnd_tensor sinks;        /* floating [heads]: a logit that joins the denominator only */
    attnd_report *report;      /* filled in, if it is not NULL */

    /* Query i of Sq sits at p = i + Sk - Sq, or with `top_left` at p = i. It sees the keys from
     * p - window_left to p + window_right, where -1 is no limit, and if `causal` none after p. */
    int64_t window_left, window_right;
    uint64_t dropout_seed;
    float scale;   /* with `has_scale`; without, it must be 0 and 1 / sqrt(dim) is used */
    float softcap; /* c * tanh(score / c); 0 for none */
    float dropout; /* the probability that a weight is dropped */
    bool has_scale, causal, top_left;

    /* The cudaStream_t whose work makes and uses the call's device tensors; NULL for the default
     * one. It must last until the call is done, and cannot be cudaStreamPerThread. */
    void *stream;
    const attnd_runtime *runtime; /* NULL for ATTND_RUNTIME_INIT's */
    /* NULL, or device memory from which the kernels read the seed, in place of dropout_seed. So
     * each replay of a CUDA graph can have another. It needs a NULL client. */
    const uint64_t *device_seed;
    /* With k and v of ATTND_FLOAT8_E4M3: an element is its byte's value times this. 0 means 1. */
    float k_scale, v_scale;
} attnd_attention;

#define ATTND_SAVED_EXTRA 2

static inline attnd_attention attnd_attention_defaults(void)
{
    attnd_attention attention;
    memset(&attention, 0, sizeof attention);
    attention.size = sizeof attention;
    attention.window_left = attention.window_right = -1;
    return attention;
}

#define ATTND_ATTENTION_INIT attnd_attention_defaults()

/* Attention over the call's own k and v. In a packed batch sequence i has the rows from
 * cu_seqlens[i] to cu_seqlens[i + 1], and each array has `offsets` entries, one more than there are
 * sequences. A dense batch has NULL, NULL and 0. Rows that see no key come out as zeros. */
ATTND_API attnd_code attnd_forward(attnd_client *client, const attnd_attention *attention,
                                   const int64_t *cu_seqlens_q, const int64_t *cu_seqlens_k,
                                   size_t offsets, attnd_call **async);

/* A page table that the caller manages, as in PagedAttention. The slots of the pages in row i of
 * the table, laid end to end, hold sequence i's keys from begins[i] up to ends[i]. Entries that
 * hold no key may be anything. */
typedef struct {
    size_t size;
    const int64_t *table;         /* [sequences, width] */
    const int64_t *begins, *ends; /* [sequences] */
    size_t sequences, width;
} attnd_pages;

#define ATTND_PAGES_INIT                            \
    {                                               \
        sizeof(attnd_pages), NULL, NULL, NULL, 0, 0 \
    }

/* Attention over such pages. k and v are [pages, page size, heads, dim], both on the host or both
 * on the GPU, and are best kept in attnd_alloc memory. `cu_seqlens_q` has sequences + 1 entries, or
 * is NULL for a dense q. k and v have the dtype of q, or both ATTND_FLOAT8_E4M3. */
ATTND_API attnd_code attnd_forward_paged(attnd_client *client, const attnd_attention *attention,
                                         const int64_t *cu_seqlens_q, const attnd_pages *pages,
                                         attnd_call **async);

/* Like attnd_pages, but the arrays are on the GPU, and are read when the call's kernels run. */
typedef struct {
    size_t size;
    const int32_t *table;  /* [sequences, width]; or NULL with a width of 1, for page i in row i */
    const int32_t *begins; /* [sequences]; or NULL for 0 */
    const int32_t *ends;   /* [sequences], without the new keys; or NULL for all of a row's slots */
    size_t width;
    int64_t max_end; /* a limit of the caller's own on `ends`, such as its rotary table's */
} attnd_device_pages;

#define ATTND_DEVICE_PAGES_INIT                                    \
    {                                                              \
        sizeof(attnd_device_pages), NULL, NULL, NULL, 1, INT64_MAX \
    }

/* attnd_forward_paged with a NULL client and a dense q, checked and planned on the GPU. So it does
 * not wait, and a CUDA graph that captures it can be replayed as the lengths and the table change.
 * `new_k` and `new_v` are both NULL, or [sequences, tokens, heads, dim]. They are first stored in
 * the pages, from each sequence's end on. Pages of fp8 take none.
 *
 * If the arrays hold a bad value, the call changes no page and fills its outputs with NaN. A later
 * call on that GPU, or attnd_synchronize, then fails once with ATTND_INVALID_ARGUMENT.
 * ATTND_UNSUPPORTED means that the GPU cannot plan this call, and attnd_forward_paged can. */
ATTND_API attnd_code attnd_forward_device_pages(const attnd_attention *attention,
                                                const attnd_device_pages *pages,
                                                const attnd_tensor *new_k,
                                                const attnd_tensor *new_v);

/* A packed batch's offsets on the GPU, which are read when the call's kernels run. */
typedef struct {
    size_t size;
    const void *cu_seqlens_q, *cu_seqlens_k; /* [count]; one array may be both */
    size_t count;                            /* one more than there are sequences */
    bool is_int64;                           /* else they are int32_t */
} attnd_device_offsets;

#define ATTND_DEVICE_OFFSETS_INIT                          \
    {                                                      \
        sizeof(attnd_device_offsets), NULL, NULL, 0, false \
    }

/* attnd_forward with a NULL client, checked and planned on the GPU. If `pages` is not NULL it is
 * attnd_forward_paged, and cu_seqlens_k is NULL. As with attnd_forward_device_pages, it does not
 * wait, each replay reads the arrays anew, a bad value gives NaN and a late failure, and
 * ATTND_UNSUPPORTED means that only the host can plan the call. */
ATTND_API attnd_code attnd_forward_device_offsets(const attnd_attention *attention,
                                                  const attnd_device_offsets *offsets,
                                                  const attnd_device_pages *pages);

/* Each gradient has the dtype and shape of the tensor that it belongs to. */
typedef struct {
    size_t size;
    attnd_tensor dout, dlse;                /* inputs; dlse is optional */
    attnd_tensor dq, dk, dv, dbias, dsinks; /* outputs; the last two are optional */
} attnd_gradients;

static inline attnd_gradients attnd_gradients_defaults(void)
{
    attnd_gradients gradients;
    memset(&gradients, 0, sizeof gradients);
    gradients.size = sizeof gradients;
    return gradients;
}

#define ATTND_GRADIENTS_INIT attnd_gradients_defaults()

/* Takes the arguments of an attnd_forward that filled in `saved`. `out` and `lse` are not used. */
ATTND_API attnd_code attnd_backward(attnd_client *client, const attnd_attention *attention,
                                    const attnd_gradients *gradients, const int64_t *cu_seqlens_q,
                                    const int64_t *cu_seqlens_k, size_t offsets,
                                    attnd_call **async);

/* The same for attnd_forward_device_offsets without pages. */
ATTND_API attnd_code attnd_backward_device_offsets(const attnd_attention *attention,
                                                   const attnd_gradients *gradients,
                                                   const attnd_device_offsets *offsets);

/* Waits for all of this process's work on each GPU where it has run attnd's kernels itself, and
 * fails if one of them has. `report` may be NULL, and gets one late NaN report: repeat the call
 * until none is found. Like cudaDeviceSynchronize, it must not be called during a capture. */
ATTND_API attnd_code attnd_synchronize(attnd_report *report);

/* ---- Caches ---- */

/* Names a cache, a sequence or a step. Never 0. */
typedef uint64_t attnd_id;

/* One layer's shape. It may grow by fields that default to 0, so zero it or use an initialiser. */
typedef struct {
    int64_t kv_heads, head_dim, v_head_dim;
    int64_t window; /* a token attends to at most this many, itself included; 0 for no limit */
    bool latent;    /* the value is the key's first v_head_dim elements, so a step takes no v */
} attnd_layer;

/* How a cache stores keys and values. Steps always pass them in the cache's dtype. */
typedef enum { ATTND_KV_AS_GIVEN = 0, ATTND_KV_FP8_E4M3 = 1, ATTND_KV_INT8 = 2 } attnd_kv_format;

/* The steps of a mapped cache run in this process, on the daemon's pages. Whoever maps a cache can
 * read and spoil all of it, so all who open it must ask alike. */
typedef enum {
    ATTND_MAPPING_UNSTATED = 0, /* unmapped, but a --private daemon opens a mapped one too */
    ATTND_UNMAPPED = 1,
    ATTND_MAPPED = 2, /* ATTND_UNSUPPORTED over TCP, on shards and under --forbid-mapping */
    ATTND_MAPPED_IF_PRIVATE =
        3 /* as if unstated, but a --private daemon maps a new one if it can */
} attnd_mapping;

typedef struct {
    size_t size;
    const char *name;
    /* Identifies the model's weights. If it is NULL or empty, a cached prefix is found only by the
     * connection that computed it. */
    const char *fingerprint;
    const attnd_layer *layers;
    size_t layer_count;
    size_t layer_size; /* sizeof(attnd_layer), which the _INIT sets */
    attnd_dtype dtype;
    int64_t page_size;  /* tokens: a power of two from 1 to 256 */
    int64_t max_tokens; /* 0 leaves the limit to the daemon's budget */
    int64_t rollback;   /* tokens that can be truncated away in spite of a window */
    attnd_kv_format format;
    /* In an 8-bit format an element is the stored value times a scale. A positive scale is fixed,
     * and values out of range saturate. With 0, each token and head gets a scale of its own. */
    float k_scale, v_scale;
    /* The ordinal of the GPU that its steps' tensors will be on, or -1. It counts only if the
     * daemon has `--shard none`: a cache then lives on one GPU, and each GPU has its own names. */
    int64_t device;
    attnd_mapping mapping;
    /* A label for `attnd status`, which shows the last that was given. It may be NULL. */
    const char *model;
} attnd_cache_config;

#define ATTND_CACHE_CONFIG_INIT                                                                  \
    {                                                                                            \
        sizeof(attnd_cache_config), NULL, NULL, NULL, 0, sizeof(attnd_layer), ATTND_FLOAT32, 16, \
            0, 0, ATTND_KV_AS_GIVEN, 0, 0, -1, ATTND_MAPPING_UNSTATED, NULL                      \
    }

typedef struct {
    size_t size;
    int64_t sequences, tokens;
    int64_t pages_used, pages_evictable, pages_free, pages_limit;
    int64_t bytes_used;
    int64_t sequences_offloaded; /* of `sequences`; they hold no page */
    int64_t prefix_tokens;       /* that new sequences have found cached, in all */
    int64_t pages_spilled;       /* of prefixes, in host memory or on the disk */
} attnd_cache_stats;

#define ATTND_CACHE_STATS_INIT                                  \
    {                                                           \
        sizeof(attnd_cache_stats), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0 \
    }

/* Creates the named cache, or opens it if it exists with the same configuration. */
ATTND_API attnd_code attnd_cache_open(attnd_client *client, const attnd_cache_config *config,
                                      attnd_id *cache, attnd_call **async);
ATTND_API bool attnd_cache_is_mapped(attnd_client *client, attnd_id cache);
/* The GPU on which a cache is mapped, if this process has a context there, and otherwise -1. For
 * such a cache it loads the CUDA driver. The steps that begin after attnd_use_device(NULL, that
 * GPU) run in this process, and earlier ones in the daemon. */
ATTND_API int attnd_cache_device(attnd_client *client, attnd_id cache);
ATTND_API attnd_code attnd_cache_get_stats(attnd_client *client, attnd_id cache,
                                           attnd_cache_stats *stats, attnd_call **async);
/* Drops the cached prefixes of this salt, or those without one if it is NULL or empty. Sequences
 * keep their pages. */
ATTND_API attnd_code attnd_cache_forget(attnd_client *client, attnd_id cache, const char *salt,
                                        attnd_call **async);
/* Removes a cache that has no sequences, for every client. */
ATTND_API attnd_code attnd_cache_drop(attnd_client *client, attnd_id cache, attnd_call **async);

/* ---- Sequences ---- */

typedef struct {
    size_t size;
    /* The ids of its first tokens, computed or not, for prefix caching. Whole pages of committed
     * tokens whose ids are known are shared with later sequences of the same cache and salt. So
     * give ids only where equal ids mean equal keys. */
    const int64_t *tokens;
    size_t token_count;
    const char *salt; /* may be NULL */
    /* NULL, or unique in the cache. A named sequence outlives its client, until no client has held
     * it for `lease` seconds, where 0 is an hour. */
    const char *name;
    double lease;
} attnd_sequence_options;

#define ATTND_SEQUENCE_OPTIONS_INIT                            \
    {                                                          \
        sizeof(attnd_sequence_options), NULL, 0, NULL, NULL, 0 \
    }

typedef struct {
    size_t size;
    int64_t length;       /* committed tokens */
    int64_t commits;      /* steps committed, which tells whether one that timed out has landed */
    int64_t known_tokens; /* how many ids it has; more or fewer than `length` */
    int64_t pages;        /* that it holds, shared or not */
    double lease_left;    /* seconds, if it is named; the whole lease while it is attached */
    bool offloaded;
    bool attached;  /* a client holds it */
    char name[129]; /* empty if it has none */
} attnd_sequence_info;

#define ATTND_SEQUENCE_INFO_INIT                                     \
    {                                                                \
        sizeof(attnd_sequence_info), 0, 0, 0, 0, 0, false, false, "" \
    }

/* *sequence is set, and can be used, as soon as the function returns. *length is a result: the
 * sequence starts with the longest cached prefix of its tokens that leaves one or more to compute.
 * `options` and `length` may be NULL. */
ATTND_API attnd_code attnd_sequence_open(attnd_client *client, attnd_id cache,
                                         const attnd_sequence_options *options, attnd_id *sequence,
                                         int64_t *length, attnd_call **async);

/* Like attnd_sequence_open, but the sequence starts with the committed tokens, the ids and the salt
 * of `source`, so `options` can give only a name and a lease. The two share their pages,
 * copy-on-write. */
ATTND_API attnd_code attnd_sequence_fork(attnd_client *client, attnd_id source,
                                         const attnd_sequence_options *options, attnd_id *sequence,
                                         int64_t *length, attnd_call **async);

ATTND_API attnd_code attnd_sequence_length(attnd_client *client, attnd_id sequence, int64_t *length,
                                           attnd_call **async);
ATTND_API attnd_code attnd_sequence_get_info(attnd_client *client, attnd_id sequence,
                                             attnd_sequence_info *info, attnd_call **async);
/* The sequence's known token ids. Release *tokens with free(). */
ATTND_API attnd_code attnd_sequence_get_tokens(attnd_client *client, attnd_id sequence,
                                               int64_t **tokens, size_t *count, attnd_call **async);

#define ATTND_AFTER_KNOWN_IDS (-1)

/* Gives the ids of the tokens from `start` on, computed or not. It may leave no gap, and a token
 * that has an id must be given the same again, so it is safe to repeat. ATTND_AFTER_KNOWN_IDS as
 * `start` appends unchecked. Such a call is undone if it passes its deadline, and can then be
 * repeated. */
ATTND_API attnd_code attnd_sequence_extend(attnd_client *client, attnd_id sequence, int64_t start,
                                           const int64_t *tokens, size_t count, attnd_call **async);

/* Keeps the first `length` tokens, and ends any reservation. Set `keep_ids` only if the same tokens
 * past `length` will be computed again. */
ATTND_API attnd_code attnd_sequence_truncate(attnd_client *client, attnd_id sequence,
                                             int64_t length, bool keep_ids, attnd_call **async);

/* sequences[i] becomes a fork of what sequences[sources[i]] was: all of them, or none. */
ATTND_API attnd_code attnd_sequence_reorder(attnd_client *client, const attnd_id *sequences,
                                            const int64_t *sources, size_t count,
                                            attnd_call **async);

/* Reserves the pages for `tokens` more tokens, in place of any earlier reservation. Until they are
 * used, the daemon does not offload the sequence. */
ATTND_API attnd_code attnd_sequence_reserve(attnd_client *client, attnd_id sequence, int64_t tokens,
                                            attnd_call **async);

/* Moves the sequence's keys and values to host memory or disk, until its next step or
 * reservation. */
ATTND_API attnd_code attnd_sequence_offload(attnd_client *client, attnd_id sequence,
                                            attnd_call **async);

/* Copies out one layer's keys and values for the committed tokens from `start` up to `stop`, as
 * they are stored: 8-bit elements are multiplied by their scales. k and v are [stop - start,
 * kv_heads, dim] in the cache's dtype, and one of them may be NULL. Either may lie on a GPU (see
 * "GPUs"), and is then filled through the host, in the order of the CUstream `stream`. The sequence
 * may be in a step, and an offloaded one stays offloaded. Tokens that have left the layer's window
 * are refused. */
ATTND_API attnd_code attnd_sequence_read(attnd_client *client, attnd_id sequence, int64_t layer,
                                         int64_t start, int64_t stop, const attnd_tensor *k,
                                         const attnd_tensor *v, void *stream, attnd_call **async);

/* Frees the sequence, named or not, and deletes its snapshot. */
ATTND_API attnd_code attnd_sequence_close(attnd_client *client, attnd_id sequence,
                                          attnd_call **async);

/* ---- Named sequences ---- */

/* Releases the sequence without freeing it, so that any client can resume it within its lease. The
 * id is no longer valid. */
ATTND_API attnd_code attnd_sequence_detach(attnd_client *client, attnd_id sequence,
                                           attnd_call **async);

/* Attaches to a named sequence. *sequence and *length are as in attnd_sequence_open. It gives
 * ATTND_SEQUENCE_LOST if there is none. If another client holds it, it gives
 * ATTND_PERMISSION_DENIED, or with `takeover` that client loses the sequence, and cannot commit a
 * step that it is in. */
ATTND_API attnd_code attnd_sequence_resume(attnd_client *client, attnd_id cache, const char *name,
                                           bool takeover, attnd_id *sequence, int64_t *length,
                                           attnd_call **async);

/* The cache's named sequences in order of name, then NULL. One free(*sequences) releases all. */
ATTND_API attnd_code attnd_cache_list_sequences(attnd_client *client, attnd_id cache,
                                                attnd_sequence_info ***sequences,
                                                attnd_call **async);

/* These write a snapshot of one named sequence, or of each in the cache, and are done once the
 * snapshots are on the disk. */
ATTND_API attnd_code attnd_sequence_save(attnd_client *client, attnd_id sequence,
                                         attnd_call **async);
ATTND_API attnd_code attnd_cache_save(attnd_client *client, attnd_id cache, attnd_call **async);

/* ---- Steps: transactions that add tokens to sequences ---- */

typedef struct {
    size_t size;
    /* The daemon aborts the step once it has had no request or work for this many seconds, and its
     * later requests fail with ATTND_DEADLINE_EXCEEDED. 0 for the daemon's --step-timeout. */
    double idle_timeout;
    /* A draft tree, as in speculative decoding, or NULL. For each new token in order, its parent:
     * an earlier one of its sequence's new tokens, counted from 0, or -1 for the last committed
     * token. Of the new tokens, each then sees only itself and its ancestors. */
    const int64_t *parents;
    size_t parent_count;
    /* The id of each new token in order, or NULL. It saves an attnd_sequence_extend from each
     * sequence's length. Not with `parents`. */
    const int64_t *tokens;
    size_t token_count;
} attnd_step_options;

#define ATTND_STEP_OPTIONS_INIT                         \
    {                                                   \
        sizeof(attnd_step_options), 0, NULL, 0, NULL, 0 \
    }

/* Reserves pages for counts[i] more tokens of sequences[i]: all of them, or none.
 * *step is set, and can be used, as soon as the function returns. `options` may be NULL. */
ATTND_API attnd_code attnd_step_begin(attnd_client *client, attnd_id cache,
                                      const attnd_id *sequences, const int64_t *counts,
                                      size_t count, const attnd_step_options *options,
                                      attnd_id *step, attnd_call **async);

/* Appends k and v, if present, to one layer. Then, if q is present, attends to that layer's keys,
 * old and new. The tensors are packed in the order of the step's sequences. On a mapped cache it
 * waits for the step to begin and then runs in this process, even with `async`. A commit or an
 * abort on another thread waits for it. An abort from its runtime's `interrupted` takes effect when
 * it ends. On a GPU its kernels are enqueued on attention->stream, and a commit or an abort waits
 * for them, even with `async`. */
ATTND_API attnd_code attnd_step_layer(attnd_client *client, attnd_id step, int64_t layer,
                                      const attnd_attention *attention, attnd_call **async);

/* Makes the new tokens part of their sequences. Refused, leaving the step open, until every layer
 * has been appended. */
ATTND_API attnd_code attnd_step_commit(attnd_client *client, attnd_id step, attnd_call **async);

/* The new tokens to keep. Sequence i keeps counts[i] of its new tokens, which `tokens` lists,
 * counted from 0, sequence after sequence. Each list is a path: it starts at a token whose parent
 * is -1, and each next token is a child of the last. In a step without parents that is 0, 1, 2 and
 * so on. */
typedef struct {
    size_t size;
    const int64_t *counts;
    size_t sequences;
    const int64_t *tokens;
    size_t token_count;
} attnd_paths;

#define ATTND_PATHS_INIT                      \
    {                                         \
        sizeof(attnd_paths), NULL, 0, NULL, 0 \
    }

/* Commits the tokens in `keep`, and drops the step's others. If moving their keys fails, the step
 * is aborted, and the error says so. */
ATTND_API attnd_code attnd_step_commit_paths(attnd_client *client, attnd_id step,
                                             const attnd_paths *keep, attnd_call **async);

/* Leaves the sequences as they were. */
ATTND_API attnd_code attnd_step_abort(attnd_client *client, attnd_id step, attnd_call **async);

/* ---- Decode plans: steps that a CUDA graph replays ----
 *
 * A plan keeps a step's lengths and page tables at fixed addresses on the GPU. Capture its layers
 * once. Then for each step: attnd_step_begin, attnd_decode_plan_bind, launch the graph, commit. */
typedef struct attnd_decode_plan attnd_decode_plan;

/* For steps that add one token to each of at most batch_size sequences, and leave none longer than
 * max_length. The cache must be mapped on a GPU that this process uses: see attnd_cache_device. */
ATTND_API attnd_code attnd_decode_plan_create(attnd_client *client, attnd_id cache,
                                              int64_t batch_size, int64_t max_length,
                                              attnd_decode_plan **plan);
/* A step that it is bound to goes on. Later replays of its layers are refused. Accepts NULL. */
ATTND_API void attnd_decode_plan_free(attnd_decode_plan *plan);

/* Enqueues a layer of whichever step is bound when the kernels run. It takes q, k and, unless the
 * layer is latent, v, on the GPU and with batch_size rows, and no mask or bias. Rows past the
 * step's sequences are padding, and give zeros. If no step is bound, the kernels write no page and
 * give NaN, and a later call fails with ATTND_INVALID_ARGUMENT. */
ATTND_API attnd_code attnd_decode_plan_layer(const attnd_decode_plan *plan, int64_t layer,
                                             const attnd_attention *attention);

/* Waits for the step to begin, and enqueues its lengths and changed pages on the CUstream. The
 * layers must run on that stream, or in work that it waits for, and the stream must outlast the
 * step. A commit, even a refused one, or an abort waits for the stream and unbinds the plan, so
 * neither may come while the stream is being captured. Both first wait for an
 * attnd_decode_plan_layer that another thread is in. */
ATTND_API attnd_code attnd_decode_plan_bind(attnd_client *client, attnd_decode_plan *plan,
                                            attnd_id step, void *stream);

#ifdef __cplusplus
}
#endif

#endif

#include "proto/tls_link.h"

#include <errno.h>
#include <math.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/clock.h"
#include "proto/address.h"
#include "proto/tls.h"

struct tls_link {
    SSL *ssl;
    BIO_METHOD *method;
    int socket;
    const char *peer, *ca; // for the handshake's errors
    bool ended;            // the socket has reached end of file
    int socket_error;      // the latest errno that was not EAGAIN
    int failure;           // as an errno. OpenSSL is not to be called after one.
};

// ---- A socket BIO, since OpenSSL's own would raise SIGPIPE in the program that links us ----

static int record_result(BIO *bio, ssize_t result, int direction)
{
    BIO_clear_retry_flags(bio);
    if (result < 0 && errno == EAGAIN)
        BIO_set_flags(bio, BIO_FLAGS_SHOULD_RETRY | direction);
    else if (result < 0)
        ((tls_link *)BIO_get_data(bio))->socket_error = errno;
    return (int)result;
}

static int socket_write(BIO *bio, const char *from, int count)
{
    const tls_link *link = BIO_get_data(bio);
    return record_result(bio, send(link->socket, from, (size_t)count, MSG_DONTWAIT | MSG_NOSIGNAL),
                         BIO_FLAGS_WRITE);
}

static int socket_read(BIO *bio, char *to, int count)
{
    tls_link *link = BIO_get_data(bio);
    ssize_t received = recv(link->socket, to, (size_t)count, MSG_DONTWAIT);
    link->ended |= received == 0;
    return record_result(bio, received, BIO_FLAGS_READ);
}

static long socket_control(BIO *bio, int command, long number, void *pointer)
{
    (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH ||
           (command == BIO_CTRL_EOF && ((const tls_link *)BIO_get_data(bio))->ended);
}

static bool attach_socket(tls_link *link)
{
    link->method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "attnd");
    bool ok = link->method && BIO_meth_set_write(link->method, socket_write) &&
              BIO_meth_set_read(link->method, socket_read) &&
              BIO_meth_set_ctrl(link->method, socket_control);
    BIO *bio = ok ? BIO_new(link->method) : NULL;
    if (!bio)
        return false;
    BIO_set_data(bio, link);
    BIO_set_init(bio, 1);
    SSL_set_bio(link->ssl, bio, bio);
    return true;
}

// ---- The handshake ----

static bool expect_host(SSL *ssl, const char *address)
{
    host_text host = address_host(address);
    if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(ssl), host.text))
        return true;
    SSL_set_hostflags(ssl,
                      X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS | X509_CHECK_FLAG_NEVER_CHECK_SUBJECT);
    return *host.text && SSL_set1_host(ssl, host.text) && SSL_set_tlsext_host_name(ssl, host.text);
}

static bool trust_system_certificates(SSL_CTX *context)
{
#ifdef ATTND_OWN_OPENSSL
    // The wheel's OpenSSL does not know where this system keeps them. These are the files of
    // Debian, Alpine and Arch; of Red Hat; and of SUSE.
    static const char *const bundles[] = {"/etc/ssl/certs/ca-certificates.crt",
                                          "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
                                          "/etc/ssl/ca-bundle.pem"};
    if (!secure_getenv(X509_get_default_cert_file_env()))
        for (int i = 0; i < COUNT_OF(bundles); i++)
            if (access(bundles[i], R_OK) == 0)
                return SSL_CTX_set_default_verify_dir(context) &&
                       SSL_CTX_load_verify_file(context, bundles[i]);
#endif
    return SSL_CTX_set_default_verify_paths(context);
}

static SSL_CTX *create_client_context(const char *ca, fault *why)
{
    SSL_CTX *context = tls_create_context(TLS_client_method(), why);
    if (!context)
        return NULL;
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    if (*ca ? SSL_CTX_load_verify_file(context, ca) : trust_system_certificates(context))
        return context;
    fault_set(why, FAULT_INVALID_ARGUMENT, "cannot use the certificates of %s: %s",
              *ca ? ca : "the system", tls_take_error());
    SSL_CTX_free(context);
    return NULL;
}

bool tls_check_ca_file(const char *ca, fault *why)
{
    SSL_CTX *context = create_client_context(ca, why);
    bool ok = context != NULL;
    SSL_CTX_free(context);
    return ok;
}

// A server's end has no `address`.
static tls_link *open_link(int socket, SSL_CTX *context, const char *address, const char *ca,
                           fault *why)
{
    tls_link *link = allocate(1, sizeof *link, "a TLS connection", why);
    if (!link)
        return NULL;
    *link = (tls_link){SSL_new(context), .socket = socket, .peer = address ? address : "the peer",
                       .ca = ca};
    if (!link->ssl || !attach_socket(link) || (address && !expect_host(link->ssl, address))) {
        fault_set(why, FAULT_UNAVAILABLE, "cannot set TLS up: %s", tls_take_error());
        tls_close(link);
        return NULL;
    }
    (address ? SSL_set_connect_state : SSL_set_accept_state)(link->ssl);
    return link;
}

tls_link *tls_open_client(int socket, const char *address, const char *ca, fault *why)
{
    SSL_CTX *context = create_client_context(ca, why);
    tls_link *link = context ? open_link(socket, context, address, ca, why) : NULL;
    SSL_CTX_free(context);
    return link;
}

tls_link *tls_open_server(int socket, SSL_CTX *context, fault *why)
{
    return open_link(socket, context, NULL, "", why);
}

static void explain_handshake(tls_link *link, int kind, fault *why)
{
    long verify_result = SSL_get_verify_result(link->ssl);
    bool is_not_tls = ERR_GET_REASON(ERR_peek_error()) == SSL_R_WRONG_VERSION_NUMBER;
    const char *reason = tls_take_error();
    if (verify_result != X509_V_OK)
        fault_set(why, FAULT_PERMISSION_DENIED, "the certificate of %s is not trusted by %s: %s",
                  link->peer, *link->ca ? link->ca : "the system, and no tls_ca is given",
                  X509_verify_cert_error_string(verify_result));
    else if (kind != SSL_ERROR_SSL)
        fault_set(why, FAULT_UNAVAILABLE, "%s closed the connection in the TLS handshake",
                  link->peer);
    else
        fault_set(why, FAULT_PROTOCOL, "the TLS handshake with %s failed: %s", link->peer,
                  is_not_tls ? "it does not speak TLS" : reason);
}

int tls_advance_handshake(tls_link *link, fault *why)
{
    ERR_clear_error();
    int kind = SSL_get_error(link->ssl, SSL_do_handshake(link->ssl));
    if (kind == SSL_ERROR_NONE)
        return 0;
    if (kind == SSL_ERROR_WANT_READ || kind == SSL_ERROR_WANT_WRITE)
        return kind == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT;
    explain_handshake(link, kind, why);
    return -1;
}

bool tls_export_binding(tls_link *link, uint8_t binding[TLS_BINDING_BYTES], fault *why)
{
    static const char label[] = "EXPORTER-Channel-Binding";
    // Without the extension, two sessions of TLS 1.2 can be made to share their secret.
    if (SSL_version(link->ssl) < TLS1_3_VERSION && SSL_get_extms_support(link->ssl) != 1)
        return FAIL(why, FAULT_PROTOCOL, "%s has TLS 1.2 without the extended master secret",
                    link->peer);
    return SSL_export_keying_material(link->ssl, binding, TLS_BINDING_BYTES, label, strlen(label),
                                      (const uint8_t *)"", 0, true) == 1 ||
           FAIL(why, FAULT_UNAVAILABLE, "cannot bind to the TLS session: %s", tls_take_error());
}

static bool await_handshake(tls_link *link, double seconds, fault *why)
{
    int64_t deadline_ns = clock_after((uint64_t)ceil(fmin(seconds, 1e6) * 1e3), NS_PER_MS);
    int event;
    while ((event = tls_advance_handshake(link, why)) > 0) {
        if (clock_now_ns() >= deadline_ns)
            return FAIL(why, FAULT_DEADLINE_EXCEEDED,
                        "%s did not finish the TLS handshake within %g s", link->peer, seconds);
        poll(&(struct pollfd){link->socket, (short)event}, 1, clock_ms_until(deadline_ns));
    }
    return event == 0;
}

tls_link *tls_connect(int socket, const char *address, const char *ca, double seconds, fault *why)
{
    tls_link *link = tls_open_client(socket, address, ca, why);
    if (link && await_handshake(link, seconds, why))
        return link;
    tls_close(link);
    return NULL;
}

void tls_close(tls_link *link)
{
    if (!link)
        return;
    SSL_free(link->ssl);
    BIO_meth_free(link->method);
    free(link);
}

// ---- Sending and receiving ----

// After an OpenSSL call that moved no bytes: records the failure, unless it only has to wait.
static void record_failure(tls_link *link)
{
    int kind = SSL_get_error(link->ssl, 0);
    ERR_clear_error();
    if (kind == SSL_ERROR_WANT_READ || kind == SSL_ERROR_WANT_WRITE)
        return;
    link->failure = link->socket_error      ? link->socket_error
                    : kind == SSL_ERROR_SSL ? EBADMSG
                                            : ECONNRESET;
    shutdown(link->socket, SHUT_RDWR); // so that poll() leads to the call that reports it
}

static ssize_t io_result(const tls_link *link, size_t moved)
{
    errno = link->failure ? link->failure : EAGAIN;
    return moved > 0 ? (ssize_t)moved : -1;
}

ssize_t tls_send(tls_link *link, const struct iovec *parts, size_t count)
{
    size_t sent = 0;
    for (const struct iovec *part = parts; part < parts + count && !link->failure; part++) {
        for (size_t at = 0, more; at < part->iov_len; at += more, sent += more) {
            ERR_clear_error();
            if (SSL_write_ex(link->ssl, (char *)part->iov_base + at, part->iov_len - at, &more))
                continue;
            if (!link->socket_error) {
                record_failure(link);
                return io_result(link, sent);
            }
            // Do not mark the link failed: what the peer sent before closing can still be read.
            ERR_clear_error();
            errno = link->socket_error;
            return -1;
        }
    }
    return io_result(link, sent);
}

ssize_t tls_receive(tls_link *link, struct iovec into)
{
    size_t received = 0;
    for (size_t more; received < into.iov_len && !link->failure; received += more) {
        ERR_clear_error();
        if (!SSL_read_ex(link->ssl, (char *)into.iov_base + received, into.iov_len - received,
                         &more)) {
            record_failure(link);
            break;
        }
    }
    return io_result(link, received);
}

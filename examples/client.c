/* A robot's side of docs/protocol.md, in C, on libzmq and msgpack-c.
 *
 *   cc -O2 client.c -o client -lzmq -lmsgpackc -lm
 *   echo "0.2 0.5 0 0" | ./client tcp://127.0.0.1:5555 [DEADLINE_SECONDS]
 *
 * Each line on standard input is an observation in the bundle's order, and each line of output is
 * the source and the command. It never arms the node: run `safe-node arm` for that.
 * It supports the fallbacks that need no reading, `zero` and `constant`, and rejects the others.
 */
#define _DEFAULT_SOURCE
#include <math.h>
#include <msgpack.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <zmq.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "arrays are little-endian");
enum { MAX_VALUES = 1024, MAX_REPLY_BYTES = 1 << 20 };

typedef struct {
  void *socket;
  char bundle[65];
  size_t actuator_count;
  double low[MAX_VALUES], high[MAX_VALUES], deadline, max_silence;
  float rest[MAX_VALUES], applied[MAX_VALUES];
  uint64_t connection, sequence;
  double last_call_time, first_miss_time, last_reset;
  bool stopped;
  msgpack_unpacked reply;
} Client;

static double get_time(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void fail(const char *message) {
  fprintf(stderr, "client: error: %s\n", message);
  exit(2);
}

/* Reading msgpack. A missing or mistyped value reads as nil, NaN or empty. */
static bool is_string(msgpack_object value, const char *text) {
  return value.type == MSGPACK_OBJECT_STR && value.via.str.size == strlen(text) &&
         !memcmp(value.via.str.ptr, text, value.via.str.size);
}
static msgpack_object get_field(msgpack_object map, const char *key) {
  for (uint32_t i = 0; map.type == MSGPACK_OBJECT_MAP && i < map.via.map.size; i++)
    if (is_string(map.via.map.ptr[i].key, key)) return map.via.map.ptr[i].val;
  return (msgpack_object){.type = MSGPACK_OBJECT_NIL};
}
static double get_double(msgpack_object value) {
  return value.type == MSGPACK_OBJECT_FLOAT64 ? value.via.f64 : NAN;
}
static bool is_integer(msgpack_object value, uint64_t expected) {
  return value.type == MSGPACK_OBJECT_POSITIVE_INTEGER && value.via.u64 == expected;
}
static size_t get_length(msgpack_object value) {
  return value.type == MSGPACK_OBJECT_ARRAY ? value.via.array.size : 0;
}

static msgpack_packer *pack_string(msgpack_packer *packer, const char *text) {
  msgpack_pack_str_with_body(packer, text, strlen(text));
  return packer;
}

/* The next reply before `deadline`, valid until the next call. */
static bool receive_reply(Client *client, double deadline) {
  static char frame[MAX_REPLY_BYTES];
  for (double remaining; (remaining = deadline - get_time()) > 0;) {
    zmq_pollitem_t item = {.socket = client->socket, .events = ZMQ_POLLIN};
    if (zmq_poll(&item, 1, (long)(1000 * remaining)) <= 0) continue;
    int size = zmq_recv(client->socket, frame, sizeof frame, ZMQ_DONTWAIT);
    if (size > 0 && size <= MAX_REPLY_BYTES &&
        msgpack_unpack_next(&client->reply, frame, size, &(size_t){0}) == MSGPACK_UNPACK_SUCCESS)
      return true;
  }
  return false;
}

static void read_status(Client *client, msgpack_object status) {
  msgpack_object spec = get_field(status, "spec"), bundle = get_field(status, "bundle");
  msgpack_object actuators = get_field(spec, "actuators"), fallback = get_field(spec, "fallback");
  msgpack_object rest = get_field(fallback, "rest");
  client->actuator_count = get_length(actuators);
  if (!is_integer(get_field(status, "version"), 1) || bundle.type != MSGPACK_OBJECT_STR ||
      bundle.via.str.size != 64 || client->actuator_count > MAX_VALUES ||
      get_length(rest) != client->actuator_count)
    fail("the node's status is not that of protocol version 1");
  if (get_length(get_field(fallback, "indices")))
    fail("this client has no `hold` or `damp` fallback");
  memcpy(client->bundle, bundle.via.str.ptr, 64);
  for (size_t i = 0; i < client->actuator_count; i++) {
    double low = client->low[i] = get_double(get_field(actuators.via.array.ptr[i], "low"));
    double high = client->high[i] = get_double(get_field(actuators.via.array.ptr[i], "high"));
    float value = fmin(fmax(get_double(rest.via.array.ptr[i]), low), high);
    /* Rounding to a float can step outside a bound. */
    if (value < low || value > high) value = nextafterf(value, (low + high) / 2);
    client->rest[i] = client->applied[i] = value;
  }
  if (!(client->deadline > 0)) client->deadline = get_double(get_field(spec, "period"));
  client->max_silence = get_double(get_field(get_field(spec, "timing"), "max_silence"));
  client->last_reset = get_double(get_field(status, "last_reset"));
  client->stopped = is_string(get_field(status, "state"), "stopped");
}

static void connect_to_node(Client *client, const char *endpoint) {
  static const char status_request[] = "\x82\xa4" "type" "\xa3" "ask" "\xa4" "verb" "\xa6" "status";
  client->socket = zmq_socket(zmq_ctx_new(), ZMQ_DEALER);
  zmq_setsockopt(client->socket, ZMQ_LINGER, &(int){0}, sizeof(int));
  zmq_setsockopt(client->socket, ZMQ_IMMEDIATE, &(int){1}, sizeof(int));
  zmq_setsockopt(client->socket, ZMQ_SNDTIMEO, &(int){5000}, sizeof(int));
  msgpack_unpacked_init(&client->reply);
  if (zmq_connect(client->socket, endpoint) ||
      zmq_send(client->socket, status_request, sizeof status_request - 1, 0) < 0 ||
      !receive_reply(client, get_time() + 5))
    fail("no node answered");
  read_status(client, client->reply.data);
  if (getentropy(&client->connection, sizeof client->connection)) fail("no random numbers");
  client->connection = client->connection >> 2 | 1;
  client->first_miss_time = INFINITY;
}

static bool send_observation(Client *client, const float *values, size_t count, double start_time) {
  msgpack_sbuffer buffer;
  msgpack_packer packer, *p = &packer;
  msgpack_sbuffer_init(&buffer);
  msgpack_packer_init(p, &buffer, msgpack_sbuffer_write);
  msgpack_pack_map(p, 8);
  pack_string(pack_string(p, "type"), "act");
  pack_string(pack_string(p, "bundle"), client->bundle);
  msgpack_pack_uint64(pack_string(p, "connection"), client->connection);
  msgpack_pack_uint64(pack_string(p, "sequence"), ++client->sequence);
  msgpack_pack_bin_with_body(pack_string(p, "observation"), values, count * sizeof(float));
  msgpack_pack_bin_with_body(pack_string(p, "applied"), client->applied,
                             client->actuator_count * sizeof(float));
  msgpack_pack_double(pack_string(p, "elapsed"), start_time - client->last_call_time);
  bool lost = start_time - client->first_miss_time > client->max_silence;
  (lost ? msgpack_pack_true : msgpack_pack_false)(pack_string(p, "lost_contact"));
  bool sent = zmq_send(client->socket, buffer.data, buffer.size, ZMQ_DONTWAIT) >= 0;
  msgpack_sbuffer_destroy(&buffer);
  return sent;
}

/* Copies the response's action if it may be applied. A stop latches until a reset, even if the
 * node restarts. */
static bool accept_response(Client *client, msgpack_object response) {
  double reset = get_double(get_field(response, "last_reset"));
  if (reset > 0 && reset != client->last_reset) client->stopped = false, client->last_reset = reset;
  client->stopped |= is_string(get_field(response, "state"), "stopped");
  msgpack_object action = get_field(response, "action");
  if (client->stopped || is_string(get_field(response, "source"), "fallback") ||
      action.type != MSGPACK_OBJECT_BIN ||
      action.via.bin.size != client->actuator_count * sizeof(float))
    return false;
  memcpy(client->applied, action.via.bin.ptr, action.via.bin.size);
  for (size_t i = 0; i < client->actuator_count; i++) /* NaN fails both comparisons. */
    if (!(client->low[i] <= client->applied[i] && client->applied[i] <= client->high[i]))
      return false;
  return true;
}

/* Leaves the command in `client->applied` within the deadline, and returns its source. */
static const char *act(Client *client, const float *values, size_t count) {
  double start_time = get_time();
  bool sent = send_observation(client, values, count, start_time);
  client->last_call_time = start_time;
  client->first_miss_time = fmin(client->first_miss_time, start_time);
  while (sent && receive_reply(client, start_time + 0.85 * client->deadline)) {
    msgpack_object response = client->reply.data;
    if (!is_string(get_field(response, "type"), "answer") ||
        !is_integer(get_field(response, "sequence"), client->sequence) ||
        !is_integer(get_field(response, "connection"), client->connection))
      continue;
    if (get_time() > start_time + client->deadline) break;
    client->first_miss_time = INFINITY;
    if (!accept_response(client, response)) break;
    return is_string(get_field(response, "source"), "policy") ? "policy" : "recovery";
  }
  memcpy(client->applied, client->rest, sizeof client->rest);
  return "fallback";
}

int main(int argc, char **argv) {
  static Client client;
  static char line[32 * MAX_VALUES];
  if (argc < 2) fail("usage: client ENDPOINT [DEADLINE_SECONDS]");
  client.deadline = argc > 2 ? atof(argv[2]) : 0;
  connect_to_node(&client, argv[1]);
  while (fgets(line, sizeof line, stdin)) {
    float values[MAX_VALUES];
    size_t count = 0;
    for (char *cursor = line, *end; count < MAX_VALUES; cursor = end, count++) {
      values[count] = strtof(cursor, &end);
      if (end == cursor) break;
    }
    printf("%s", act(&client, values, count));
    for (size_t i = 0; i < client.actuator_count; i++) printf(" %.9g", client.applied[i]);
    puts("");
    fflush(stdout);
  }
  return 0;
}

/* A first-order lag as a co-simulation FMU, of FMI 2 or, with -DFMI3, of FMI 3:
 *
 *     tau dx/dt = (on ? gear * u : 0) + load - x
 *
 * With -DGLOBAL all instances share one state, as in code that some tools generate. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { X, U, LOAD, TAU, FAIL_ABOVE, NAN_ABOVE, STOP_ABOVE, TWICE, GEAR, ON, STEPS, PAIR, SUMS = 13 };
enum { OK, WARNING, DISCARD, ERROR };

#ifdef FMI3
#include "fmi3Functions.h"
#define STATUS fmi3Status
#define LOG(m, text) m->logger(NULL, fmi3Error, "error", text)
typedef fmi3LogMessageCallback Logger;
#else
#include "fmi2Functions.h"
#define STATUS fmi2Status
#define LOG(m, text) m->logger(NULL, "lag", fmi2Error, "error", "%s", text)
typedef fmi2CallbackLogger Logger;
#endif

typedef struct {
    double v[15], time;
    int running;
    Logger logger;
} Model;

static void *create(Logger logger)
{
#ifdef GLOBAL
    static Model shared;
    Model *m = &shared;
#else
    Model *m = malloc(sizeof *m);
#endif
    *m = (Model){{[TAU] = 2, [FAIL_ABOVE] = 1e9, 1e9, 1e9, [GEAR] = 1, [ON] = 1}, 0, 0, logger};
    return m;
}

static void destroy(void *m)
{
#ifndef GLOBAL
    free(m);
#endif
}

static int start(Model *m)
{
    m->running = m->v[TAU] > 0;
    if (!m->running) LOG(m, "tau must not be zero");
    return m->running ? OK : ERROR;
}

static double get(Model *m, unsigned reference)
{
    return reference == TWICE ? 2 * m->v[X] : m->v[reference];
}

static int set(Model *m, unsigned reference, double value)
{
    if (m->running && (reference == X || reference == TAU)) return ERROR;
    m->v[reference] = value;
    return OK;
}

static int step(Model *m, double time, double duration)
{
    double *v = m->v, target = v[ON] * v[GEAR] * v[U] + v[LOAD];
#ifndef GLOBAL
    if (!m->running || fabs(time - m->time) > 1e-9) return ERROR;
#endif
    m->time = time + duration;
    v[X] = target + (v[X] - target) * exp(-duration / v[TAU]);
    v[STEPS]++, v[SUMS] += v[PAIR], v[SUMS + 1] += v[PAIR + 1];
    if (v[X] > v[FAIL_ABOVE]) {
        LOG(m, "no convergence");
        m->running = 0;
        return ERROR;
    }
    v[X] = v[X] > v[NAN_ABOVE] ? NAN : v[X];
    return v[X] > v[STOP_ABOVE] ? DISCARD : OK;
}

/* In FMI 3, one reference stands for all the elements of an array. */
#ifdef FMI3
#define ACCESS(name, type) \
    STATUS fmi3Get##name(void *m, const fmi3ValueReference r[], size_t n, type x[], size_t size) \
    { for (size_t i = 0; i < size; i++) x[i] = get(m, r[0] + i); return n == 1 ? OK : ERROR; } \
    STATUS fmi3Set##name(void *m, const fmi3ValueReference r[], size_t n, const type x[], size_t size) \
    { int s = OK; for (size_t i = 0; i < size; i++) s |= set(m, r[0] + i, x[i]); return s; }
ACCESS(Float64, fmi3Float64) ACCESS(Int32, fmi3Int32) ACCESS(Int64, fmi3Int64) ACCESS(Boolean, fmi3Boolean)

fmi3Instance fmi3InstantiateCoSimulation(fmi3String name, fmi3String token, fmi3String resources,
    fmi3Boolean visible, fmi3Boolean logging, fmi3Boolean events, fmi3Boolean early,
    const fmi3ValueReference required[], size_t count, fmi3InstanceEnvironment environment,
    Logger logger, fmi3IntermediateUpdateCallback update) { return create(logger); }
void fmi3FreeInstance(void *m) { destroy(m); }
STATUS fmi3EnterInitializationMode(void *m, fmi3Boolean a, double tolerance, double time,
    fmi3Boolean b, double stop) { ((Model *)m)->time = time; return OK; }
STATUS fmi3ExitInitializationMode(void *m) { return start(m); }
STATUS fmi3Terminate(void *m) { return OK; }
STATUS fmi3DoStep(void *m, double time, double duration, fmi3Boolean final, fmi3Boolean *event,
    fmi3Boolean *terminate, fmi3Boolean *early, double *reached)
{
    int status = step(m, time, duration);
    *terminate = status == DISCARD;
    return *terminate ? OK : status;
}
#else
#define ACCESS(name, type) \
    STATUS fmi2Get##name(void *m, const fmi2ValueReference r[], size_t n, type x[]) \
    { for (size_t i = 0; i < n; i++) x[i] = get(m, r[i]); return OK; } \
    STATUS fmi2Set##name(void *m, const fmi2ValueReference r[], size_t n, const type x[]) \
    { int s = OK; for (size_t i = 0; i < n; i++) s |= set(m, r[i], x[i]); return s; }
ACCESS(Real, fmi2Real) ACCESS(Integer, fmi2Integer) ACCESS(Boolean, fmi2Boolean)

fmi2Component fmi2Instantiate(fmi2String name, fmi2Type type, fmi2String guid, fmi2String resources,
    const fmi2CallbackFunctions *functions, fmi2Boolean visible, fmi2Boolean logging)
{ return create(functions->logger); }
void fmi2FreeInstance(void *m) { destroy(m); }
STATUS fmi2SetupExperiment(void *m, fmi2Boolean a, double tolerance, double time, fmi2Boolean b,
    double stop) { ((Model *)m)->time = time; return OK; }
STATUS fmi2EnterInitializationMode(void *m) { return OK; }
STATUS fmi2ExitInitializationMode(void *m) { return start(m); }
STATUS fmi2Terminate(void *m) { return OK; }
STATUS fmi2DoStep(void *m, double time, double duration, fmi2Boolean final)
{ return step(m, time, duration); }
STATUS fmi2GetBooleanStatus(void *m, fmi2StatusKind kind, fmi2Boolean *value)
{ *value = kind == fmi2Terminated; return OK; }
#endif

// Preloaded, this makes Soft-RoCE lack what another driver lacks: with NO_MULTICAST
// as bnxt_re, hns and qedr, and with NO_SRQ as irdma. Such a driver leaves the
// limit at 0, and Linux answers the missing call with EOPNOTSUPP.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <string.h>

static int (*query_device)(struct ibv_context *, struct ibv_device_attr *);

static int query_less(struct ibv_context *context, struct ibv_device_attr *attr)
{
	int err = query_device(context, attr);
#ifdef NO_MULTICAST
	attr->max_mcast_grp = attr->max_mcast_qp_attach = attr->max_total_mcast_qp_attach = 0;
#else
	attr->max_srq = attr->max_srq_wr = attr->max_srq_sge = 0;
#endif
	return err;
}

#ifdef NO_MULTICAST
#define MISSING "ibv_attach_mcast"
static int unsupported(void) { return errno = EOPNOTSUPP; }
#else
#define MISSING "ibv_create_srq"
static void *unsupported(void) { errno = EOPNOTSUPP; return NULL; }
#endif

// The daemon finds the library's functions by dlsym, which preloading alone does not reach.
void *dlsym(void *library, const char *name)
{
	void *(*real)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
	if (!strcmp(name, MISSING))
		return unsupported;
	if (strcmp(name, "ibv_query_device"))
		return real(library, name);
	query_device = real(library, name);
	return query_less;
}

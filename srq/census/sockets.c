//go:build ignore

// A TCP socket iterator that writes one record for each connected socket.

typedef unsigned char __u8;
typedef unsigned short __u16, __be16;
typedef unsigned int __u32, __be32, __wsum;
typedef unsigned long long __u64;
typedef int __s32;
typedef long long __s64;

#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_endian.h>

// The kernel lets only programs under a GPL-compatible licence read its
// structures and call bpf_seq_write.
char _license[] SEC("license") = "Dual MIT/GPL";

enum { AF_INET6 = 10 };

enum {
	TCP_ESTABLISHED = 1,
	TCP_FIN_WAIT1 = 4,
	TCP_FIN_WAIT2 = 5,
	TCP_CLOSE_WAIT = 8,
	TCP_LAST_ACK = 9,
	TCP_CLOSING = 11,
};

// Only the fields that are read. The loader finds their places in the running kernel.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct in6_addr {
	union {
		__be32 u6_addr32[4];
	} in6_u;
};

struct sock_common {
	__be32 skc_daddr;
	__be32 skc_rcv_saddr;
	__be16 skc_dport;
	__u16 skc_num;
	unsigned short skc_family;
	unsigned char skc_state;
	struct in6_addr skc_v6_daddr;
	struct in6_addr skc_v6_rcv_saddr;
};

struct tcp_options_received {
	__u16 rcv_wscale : 4;
	__u16 mss_clamp;
};

struct tcp_sock {
	__u32 rcv_nxt;
	__u32 rcv_wup;
	__u32 rcv_wnd;
	__u16 advmss;
	struct tcp_options_received rx_opt;
};

struct bpf_iter_meta {
	struct seq_file *seq;
};

struct bpf_iter__tcp {
	struct bpf_iter_meta *meta;
	struct sock_common *sk_common;
};

#pragma clang attribute pop

// Addresses are in network order, with IPv4 in its mapped form. The rest is in the host's.
struct record {
	__be32 local[4];
	__be32 remote[4];
	__u32 next;
	__u32 edge;
	__u16 local_port;
	__u16 remote_port;
	__u16 mss;
	__u8 scale;
	__u8 peer_closed;
};

static __always_inline void copy_address(__be32 *to, struct in6_addr *from)
{
	to[0] = from->in6_u.u6_addr32[0];
	to[1] = from->in6_u.u6_addr32[1];
	to[2] = from->in6_u.u6_addr32[2];
	to[3] = from->in6_u.u6_addr32[3];
}

SEC("iter/tcp")
int ipoibd_census(struct bpf_iter__tcp *ctx)
{
	struct sock_common *sk = ctx->sk_common;
	if (!sk)
		return 0;
	// Null for the stubs of handshakes and of TIME-WAIT.
	struct tcp_sock *tp = bpf_skc_to_tcp_sock(sk);
	if (!tp)
		return 0;

	struct record r = {};
	switch (sk->skc_state) {
	case TCP_ESTABLISHED:
	case TCP_FIN_WAIT1:
	case TCP_FIN_WAIT2:
		break;
	case TCP_CLOSE_WAIT:
	case TCP_LAST_ACK:
	case TCP_CLOSING:
		r.peer_closed = 1;
		break;
	default:
		return 0;
	}

	if (bpf_core_field_exists(sk->skc_v6_daddr) && sk->skc_family == AF_INET6) {
		copy_address(r.local, &sk->skc_v6_rcv_saddr);
		copy_address(r.remote, &sk->skc_v6_daddr);
	} else {
		r.local[2] = r.remote[2] = bpf_htonl(0xffff);
		r.local[3] = sk->skc_rcv_saddr;
		r.remote[3] = sk->skc_daddr;
	}
	r.local_port = sk->skc_num;
	r.remote_port = bpf_ntohs(sk->skc_dport);

	// rcv_wnd was last advertised when rcv_nxt was rcv_wup.
	r.next = tp->rcv_nxt;
	r.edge = tp->rcv_wup + tp->rcv_wnd;
	r.scale = BPF_CORE_READ_BITFIELD(tp, rx_opt.rcv_wscale);
	__u16 ours = tp->advmss, theirs = tp->rx_opt.mss_clamp;
	r.mss = ours < theirs ? ours : theirs;

	bpf_seq_write(ctx->meta->seq, &r, sizeof(r));
	return 0;
}

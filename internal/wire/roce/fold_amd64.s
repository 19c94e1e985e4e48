#include "textflag.h"

// FOLD moves the sum in acc on by the distance of the constants in k, and adds next.
#define FOLD(k, next, acc, tmp) \
	VPCLMULQDQ $0x00, k, acc, tmp \
	VPCLMULQDQ $0x11, k, acc, acc \
	VPXOR      next, tmp, tmp     \
	VPXOR      tmp, acc, acc

// func fold(head *[headLen]byte, data []byte, k *[3][2]uint64, out *[32]byte)
TEXT ·fold(SB), NOSPLIT, $0-48
	MOVQ head+0(FP), AX
	MOVQ data_base+8(FP), SI
	MOVQ data_len+16(FP), CX
	MOVQ k+32(FP), BX

	VMOVDQU        (AX), Y0
	VMOVDQU        32(AX), Y1
	VMOVDQU        64(AX), Y2
	VMOVDQU        96(AX), Y3
	VBROADCASTI128 (BX), Y8

by128:
	CMPQ CX, $128
	JB   narrow

	// The next packet of a message is a page further on, and the CPU's own prefetcher stops at a page's end.
	PREFETCHT0 4096(SI)
	PREFETCHT0 4160(SI)
	FOLD(Y8, (SI), Y0, Y4)
	FOLD(Y8, 32(SI), Y1, Y5)
	FOLD(Y8, 64(SI), Y2, Y6)
	FOLD(Y8, 96(SI), Y3, Y7)
	ADDQ $128, SI
	SUBQ $128, CX
	JMP  by128

narrow:
	VBROADCASTI128 16(BX), Y8
	FOLD(Y8, Y1, Y0, Y4)
	FOLD(Y8, Y2, Y0, Y4)
	FOLD(Y8, Y3, Y0, Y4)
	VMOVDQU        32(BX), X8
	VEXTRACTI128   $1, Y0, X1
	FOLD(X8, X1, X0, X4)

by16:
	CMPQ CX, $16
	JB   done
	FOLD(X8, (SI), X0, X4)
	ADDQ $16, SI
	SUBQ $16, CX
	JMP  by16

done:
	MOVQ    out+40(FP), AX
	VMOVDQU X0, (AX)
	VZEROUPPER
	RET

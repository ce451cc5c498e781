// Pause holds a pod's namespaces open until it is told to stop. Every pod has
// one, so it is written in C: it needs one thread and no runtime.

#include <signal.h>

int main(void) {
	// In a pod that shares its PID namespace this is PID 1, and inherits
	// orphans. With SIGCHLD ignored, the kernel reaps them.
	signal(SIGCHLD, SIG_IGN);

	// PID 1 gets no default signal handling, but does get the signals it blocks.
	sigset_t stop;
	sigemptyset(&stop);
	sigaddset(&stop, SIGINT);
	sigaddset(&stop, SIGTERM);
	sigprocmask(SIG_BLOCK, &stop, 0);

	int received;
	return sigwait(&stop, &received);
}

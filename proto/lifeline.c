#include "proto/lifeline.h"

#include <linux/sockios.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} one_descriptor;

static struct msghdr message_of(struct iovec *part, one_descriptor *control)
{
    return (struct msghdr){.msg_iov = part,
                           .msg_iovlen = 1,
                           .msg_control = control,
                           .msg_controllen = CMSG_LEN(sizeof(int))};
}

bool lifeline_send(int lifeline, segment_notice notice, int descriptor)
{
    one_descriptor control = {.bytes = {0}};
    control.header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(control.bytes + CMSG_LEN(0), &descriptor, sizeof descriptor);
    struct iovec part = {&notice, sizeof notice};
    struct msghdr message = message_of(&part, &control);
    if (descriptor < 0)
        message.msg_controllen = 0;
    return sendmsg(lifeline, &message, MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
}

bool lifeline_receive(int lifeline, segment_notice *notice, int *descriptor)
{
    *notice = (segment_notice){0};
    *descriptor = -1;
    one_descriptor control;
    struct iovec part = {notice, sizeof *notice};
    struct msghdr message = message_of(&part, &control);
    // Receiving would lose a descriptor that the process has no room for. A peek gives a duplicate.
    if (recvmsg(lifeline, &message, MSG_PEEK | MSG_DONTWAIT | MSG_CMSG_CLOEXEC) <= 0 ||
        (message.msg_flags & MSG_CTRUNC && !CMSG_FIRSTHDR(&message)))
        return false;
    recv(lifeline, NULL, 0, MSG_DONTWAIT);
    if (CMSG_FIRSTHDR(&message) && control.header.cmsg_type == SCM_RIGHTS)
        memcpy(descriptor, control.bytes + CMSG_LEN(0), sizeof *descriptor);
    return true;
}

void lifeline_send_release(int lifeline)
{
    send(lifeline, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

// The message stays unread, since it could carry descriptors whose closing blocks.
bool lifeline_has_release(int lifeline)
{
    int unread;
    return ioctl(lifeline, SIOCINQ, &unread) == 0 && unread > 0;
}
